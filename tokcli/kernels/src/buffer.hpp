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
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace tokcli {

static_assert(std::endian::native == std::endian::little, "word keys and id files assume little-endian");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using std::size_t;

constexpr u32 kNone = 0xFFFFFFFF;
constexpr u64 kGoldenRatio = 0x9E3779B97F4A7C15;

// Equal to models.dropout.mix.
inline u64 scramble(u64 value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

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

constexpr size_t kHugePage = 2 << 20;

// For large arrays that are read at random, which otherwise miss the TLB as well as the cache.
inline void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t skipped = -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
  if (bytes >= skipped + kHugePage)
    madvise(static_cast<u8*>(start) + skipped, (bytes - skipped) & -kHugePage, MADV_HUGEPAGE);
#endif
}

// What other threads have freed is otherwise kept for them.
inline void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

inline u64 load64(const void* address) {
  u64 value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Inner loops may read and write up to 64 elements past the room that they asked for.
template <class T>
class Buffer {
 public:
  static constexpr size_t kSlack = 64;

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
  // Quicker where there are few. It may read 32 bytes past them.
  void append_few(const T* values, size_t count) {
    constexpr size_t kStep = 32 / sizeof(T);
    T* const out = room(count);
    for (size_t at = 0; at < count; at += kStep) std::memcpy(out + at, values + at, 32);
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

// Where a hash table's slots are: a power of two of them. Inner loops take a copy, which stays in registers.
template <class T>
class SlotView {
 public:
  size_t size() const { return size_t{1} << (64 - shift_); }
  T* begin() const { return data_; }
  T* end() const { return data_ + size(); }
  T* home(u64 hash) const { return data_ + (hash >> shift_); }
  T* after(const T* slot) const { return data_ + ((slot + 1 - data_) & (size() - 1)); }

 protected:
  T* data_;
  int shift_;
};

// Zeroed slots, aligned to cache lines, with a line to spare after them.
template <class T>
class Slots : public SlotView<T> {
 public:
  explicit Slots(size_t at_least) {
    constexpr size_t kLine = 64;
    this->shift_ = std::countl_zero(u64{std::max<size_t>(at_least, 16) - 1});
    const size_t bytes = this->size() * sizeof(T), alignment = bytes >= kHugePage / 2 ? kHugePage : kLine;
    const size_t rounded = std::max(bytes, alignment);
    memory_ = std::calloc(rounded + alignment + kLine, 1);
    if (!memory_) throw std::bad_alloc();
    this->data_ = reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(memory_) + alignment) & ~(alignment - 1));
    if (alignment == kHugePage) prefer_huge_pages(this->data_, rounded);
  }
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots() { std::free(memory_); }

  void swap(Slots& other) {
    std::swap<SlotView<T>>(*this, other);
    std::swap(memory_, other.memory_);
  }

 private:
  void* memory_;
};

}  // namespace tokcli
