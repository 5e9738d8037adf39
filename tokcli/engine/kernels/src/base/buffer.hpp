// Arrays that grow without initialising their elements.
#pragma once

#include "base/basics.hpp"

namespace tokcli {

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
  TOKCLI_INLINE T* room(size_t count) {
    if (size_ + count > capacity_) grow(size_ + count);
    return end();
  }
  void set_end(const T* end) { size_ = end - data_; }
  void resize(size_t size) {
    if (size > capacity_) grow(size);
    size_ = size;
  }
  void clear() { size_ = 0; }
  // This gives the memory back too.
  void release() { Buffer().swap(*this); }

  TOKCLI_INLINE void push_back(T value) {
    *room(1) = value;
    ++size_;
  }
  void append(const T* values, size_t count) {
    if (count) std::memcpy(room(count), values, count * sizeof(T));
    size_ += count;
  }
  // This is quicker where there are few. It reads whole steps, so no other thread may be writing within the last.
  template <size_t kBytes = 32>
  TOKCLI_INLINE void append_few(const T* values, size_t count) {
    T* const out = room(count);
    size_t at = 0;
    do std::memcpy(out + at, values + at, kBytes);
    while ((at += kBytes / sizeof(T)) < count);
    size_ += count;
  }
  void swap(Buffer& other) {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

 private:
  TOKCLI_RARE void grow(size_t needed) {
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

}  // namespace tokcli
