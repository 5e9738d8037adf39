// Sixty-four bytes at a time, as one bit each.
#pragma once

#include "base/buffer.hpp"
#include "base/byte_masks.hpp"

// A function with this mark is compiled twice, and the loader takes the AVX2 one where the processor has that.
// It must not throw. ThreadSanitizer crashes in the code that makes the choice.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define TOKCLI_WITH_AVX2 __attribute__((flatten, target_clones("arch=x86-64-v3", "default")))
#else
#define TOKCLI_WITH_AVX2
#endif

namespace tokcli {

// The top bit of each byte from `at` on, but of none from `end` on. It reads 64 bytes.
inline u64 top_bits(const u8* at, const u8* end) {
  const u64 bits = bytes_over_ascii(at);
  return end - at >= 64 ? bits : bits & ((u64{1} << (end - at)) - 1);
}

// Calls `visit(address)` for each byte whose top bit is set.
template <class Visit>
inline void for_each_top_bit(const u8* at, const u8* end, Visit visit) {
  for (; at < end; at += 64) {
    for (u64 bits = top_bits(at, end); bits; bits &= bits - 1) visit(at + std::countr_zero(bits));
  }
}

}  // namespace tokcli
