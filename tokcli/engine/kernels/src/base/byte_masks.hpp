// This is the one place where the split and the JSON scan name vector instructions. Each function looks at 64 bytes,
// and gives a bit for each of them.
#pragma once

#include <array>

#include "base/basics.hpp"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define TOKCLI_SSE2
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define TOKCLI_NEON
#endif

// TOKCLI_WIDE marks the functions that use `bytes_between` or `bytes_among`. They need `has_wide_vectors()`.
#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define TOKCLI_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define TOKCLI_WIDE TOKCLI_AVX2
#elif defined(TOKCLI_NEON)
#define TOKCLI_WIDE
#endif

namespace tokcli {

// A set of bytes above ASCII. A byte's low half chooses the row, and the rest of it the bit.
struct HighBytes {
  std::array<u8, 16> rows{};

  void add(u8 byte) { rows[byte % 16] |= 1 << (byte / 16 % 8); }
};

#ifdef TOKCLI_NEON
// NEON has no instruction that gathers a bit from each byte. So each byte keeps its own bit, and neighbours are added.
template <class Test>
inline u64 bytes_where(const u8* at, Test test) {
  const uint8x16_t own_bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  auto quarter = [&](int first) { return vandq_u8(test(vld1q_u8(at + first)), own_bits); };
  const uint8x16_t sums = vpaddq_u8(vpaddq_u8(quarter(0), quarter(16)), vpaddq_u8(quarter(32), quarter(48)));
  return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

inline bool has_wide_vectors() { return true; }

inline u64 bytes_between(const u8* at, char first, char last) {
  return bytes_where(
      at, [&](uint8x16_t bytes) { return vcleq_u8(vsubq_u8(bytes, vdupq_n_u8(first)), vdupq_n_u8(last - first)); });
}

inline u64 bytes_among(const u8* at, const HighBytes& set) {
  const uint8x16_t rows = vld1q_u8(set.rows.data()), bits = vcombine_u8(vdup_n_u8(0), vcreate_u8(0x8040201008040201));
  return bytes_where(at, [&](uint8x16_t bytes) {
    return vtstq_u8(vqtbl1q_u8(rows, vandq_u8(bytes, vdupq_n_u8(15))), vqtbl1q_u8(bits, vshrq_n_u8(bytes, 4)));
  });
}

inline u64 bytes_over_ascii(const u8* at) {
  return bytes_where(at, [](uint8x16_t bytes) { return vcgeq_u8(bytes, vdupq_n_u8(0x80)); });
}

// These are the quotes, backslashes and control characters.
inline u64 bytes_special_in_json(const u8* at) {
  return bytes_where(at, [](uint8x16_t bytes) {
    const uint8x16_t marks = vorrq_u8(vceqq_u8(bytes, vdupq_n_u8('"')), vceqq_u8(bytes, vdupq_n_u8('\\')));
    return vorrq_u8(marks, vcltq_u8(bytes, vdupq_n_u8(' ')));
  });
}

#elif defined(TOKCLI_SSE2)
template <class Test>
inline u64 bytes_where(const u8* at, Test test) {
  u64 bits = 0;
  for (int first = 0; first < 64; first += 16) {
    const __m128i found = test(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at + first)));
    bits |= u64{static_cast<u16>(_mm_movemask_epi8(found))} << first;
  }
  return bits;
}

inline u64 bytes_over_ascii(const u8* at) {
  return bytes_where(at, [](__m128i bytes) { return bytes; });
}

inline u64 bytes_special_in_json(const u8* at) {
  return bytes_where(at, [](__m128i bytes) {
    const __m128i marks =
        _mm_or_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')), _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
    return _mm_or_si128(marks, _mm_cmpeq_epi8(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(' ' - 1))));
  });
}

#else
inline u64 bytes_over_ascii(const u8* at) {
  u64 bits = 0;
  for (int i = 0; i < 64; i += 8) bits |= (load64(at + i) & 0x8080808080808080) * 0x0002040810204081 >> 56 << i;
  return bits;
}
#endif

#ifdef TOKCLI_AVX2
inline bool has_wide_vectors() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }

// Both ends count, and the range holds at most 128 bytes.
TOKCLI_AVX2 inline u64 bytes_between(const u8* at, char first, char last) {
  u64 bits = 0;
  for (int half = 0; half < 64; half += 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at + half));
    const __m256i shifted = _mm256_add_epi8(bytes, _mm256_set1_epi8(static_cast<char>(127 - last)));
    const __m256i found = first == last
                              ? _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(first))
                              : _mm256_cmpgt_epi8(shifted, _mm256_set1_epi8(static_cast<char>(126 - last + first)));
    bits |= u64{static_cast<u32>(_mm256_movemask_epi8(found))} << half;
  }
  return bits;
}

TOKCLI_AVX2 inline u64 bytes_among(const u8* at, const HighBytes& set) {
  const __m256i rows = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&set.rows)));
  const __m256i own_bits = _mm256_set1_epi64x(static_cast<long long>(0x8040201008040201));
  u64 bits = 0;
  for (int half = 0; half < 64; half += 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at + half));
    const __m256i row = _mm256_shuffle_epi8(rows, _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)));  // 0 for ASCII
    const __m256i bit = _mm256_shuffle_epi8(own_bits, _mm256_srli_epi16(bytes, 4) & _mm256_set1_epi8(7));
    bits |= u64{static_cast<u32>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(row & bit, bit)))} << half;
  }
  return bits;
}
#endif

}  // namespace tokcli
