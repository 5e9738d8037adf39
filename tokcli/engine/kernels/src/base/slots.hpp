// The memory of hash tables.
#pragma once

#include "base/basics.hpp"

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace tokcli {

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

// This gives the pages within the bytes back to the system. They read as zeros afterwards.
inline void discard_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr size_t kPage = 1 << 16;  // No system has larger ones.
  const size_t skipped = -reinterpret_cast<std::uintptr_t>(start) % kPage;
  if (bytes >= skipped + kPage) madvise(static_cast<u8*>(start) + skipped, (bytes - skipped) & -kPage, MADV_DONTNEED);
#endif
}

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
    if (alignment != kHugePage) return;
    // Where calloc reuses memory it writes all of it, even the 2 MB that are there only for the alignment.
    discard_pages(memory_, rounded + alignment);
    prefer_huge_pages(this->data_, rounded);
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
