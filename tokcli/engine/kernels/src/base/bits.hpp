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

// Eight numbers in one register, where the compiler has such a type.
#ifdef __GNUC__
using Lanes = u32 __attribute__((vector_size(32)));
#else
using Lanes = u32;
#endif
constexpr size_t kLanes = sizeof(Lanes) / sizeof(u32);

inline u64 first_bits(size_t count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

// The top bit of each byte from `at` on, but of none from `end` on. It reads 64 bytes.
inline u64 top_bits(const u8* at, const u8* end) { return bytes_over_ascii(at) & first_bits(end - at); }

// Calls `visit(address)` for each byte whose top bit is set.
template <class Visit>
inline void for_each_top_bit(const u8* at, const u8* end, Visit visit) {
  for (; at < end; at += 64) {
    for (u64 bits = top_bits(at, end); bits; bits &= bits - 1) visit(at + std::countr_zero(bits));
  }
}

}  // namespace tokcli
