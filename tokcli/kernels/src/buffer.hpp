// Basic types, and arrays that grow without initialising their elements.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace tokcli {

static_assert(std::endian::native == std::endian::little, "word keys and id files assume little-endian");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using std::size_t;

constexpr u32 kNone = 0xFFFFFFFF;

// Called now and then in long loops. It throws if the user has interrupted.
using Poll = std::function<void()>;
constexpr size_t kPollMask = (1 << 18) - 1;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

inline u64 load64(const void* address) {
  u64 value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Inner loops may read and write up to 32 elements past the room that they asked for.
template <class T>
class Buffer {
 public:
  static constexpr size_t kSlack = 32;

  Buffer() { grow(0); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::free(data_); }

  T* data() const { return data_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  size_t size() const { return size_; }
  T& operator[](size_t index) const { return data_[index]; }

  // Where the next `count` elements go. They belong to the buffer once `set_end` says so.
  T* room(size_t count) {
    if (size_ + count > capacity_) grow(size_ + count);
    return end();
  }
  void set_end(const T* end) { size_ = end - data_; }
  void resize(size_t size) {
    if (size > capacity_) grow(size);
    size_ = size;
  }
  void clear() { size_ = 0; }

  void push_back(T value) {
    *room(1) = value;
    ++size_;
  }
  void append(const T* values, size_t count) {
    if (count) std::memcpy(room(count), values, count * sizeof(T));
    size_ += count;
  }
  void swap(Buffer& other) {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

 private:
  void grow(size_t needed) {
    size_t capacity = std::max(needed, capacity_ * 2);
    void* data = std::realloc(data_, (capacity + kSlack) * sizeof(T));
    if (!data) throw std::bad_alloc();
    data_ = static_cast<T*>(data);
    capacity_ = capacity;
  }

  T* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

// The zeroed slots of a hash table: a power of two of them, aligned to cache lines.
template <class T>
class Slots {
 public:
  explicit Slots(size_t at_least) : size_(std::bit_ceil(std::max<size_t>(at_least, 16))) {
    constexpr size_t kHugePage = 2 << 20;
    size_t bytes = size_ * sizeof(T);
    size_t alignment = bytes >= kHugePage ? kHugePage : 64;
    memory_ = std::calloc(bytes + alignment, 1);
    if (!memory_) throw std::bad_alloc();
    data_ = reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(memory_) + alignment) & ~(alignment - 1));
#ifdef MADV_HUGEPAGE
    // Random probes of a large table otherwise miss the TLB as well as the cache.
    if (alignment == kHugePage) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
  }
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots() { std::free(memory_); }

  size_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T* home(u64 hash) const { return data_ + ((hash >> 32) & (size_ - 1)); }
  T* after(T* slot) const { return slot + 1 == end() ? data_ : slot + 1; }

  void swap(Slots& other) {
    std::swap(size_, other.size_);
    std::swap(memory_, other.memory_);
    std::swap(data_, other.data_);
  }

 private:
  size_t size_;
  void* memory_;
  T* data_;
};

}  // namespace tokcli
