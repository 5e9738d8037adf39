// Replaces each ASCII byte by its entry in a table. Other bytes stay as they are.
#pragma once

#include <array>

#include "base/bits.hpp"

namespace tokcli {

using ByteMap = std::array<u8, 128>;

#ifdef TOKCLI_AVX2
// A shuffle looks bytes up among sixteen entries, so the table takes eight. This returns the number of bytes done.
TOKCLI_AVX2 inline size_t map_vectors(const ByteMap& table, const u8* in, size_t size, u8* out) {
  size_t at = 0;
  for (; at + 32 <= size; at += 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + at));
    const __m256i rows = _mm256_and_si256(bytes, _mm256_set1_epi8(static_cast<char>(0xF0)));
    __m256i mapped = _mm256_and_si256(bytes, _mm256_cmpgt_epi8(_mm256_setzero_si256(), bytes));
    for (int row = 0; row < 128; row += 16) {
      const __m256i entries =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&table[row])));
      const __m256i is_in_row = _mm256_cmpeq_epi8(rows, _mm256_set1_epi8(static_cast<char>(row)));
      mapped = _mm256_or_si256(mapped, _mm256_and_si256(is_in_row, _mm256_shuffle_epi8(entries, bytes)));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at), mapped);
  }
  return at;
}
#elif defined(TOKCLI_NEON)
// A lookup leaves a byte as it is if that is beyond its 64 entries.
inline size_t map_vectors(const ByteMap& table, const u8* in, size_t size, u8* out) {
  const uint8x16x4_t lower = vld1q_u8_x4(&table[0]), upper = vld1q_u8_x4(&table[64]);
  size_t at = 0;
  for (; at + 16 <= size; at += 16) {
    const uint8x16_t bytes = vld1q_u8(in + at);
    vst1q_u8(out + at, vqtbx4q_u8(vqtbx4q_u8(bytes, lower, bytes), upper, vsubq_u8(bytes, vdupq_n_u8(64))));
  }
  return at;
}
#endif

inline void map_bytes(const ByteMap& table, const u8* in, size_t size, u8* out) {
  size_t at = 0;
#ifdef TOKCLI_WIDE
  if (has_wide_vectors()) at = map_vectors(table, in, size, out);
#endif
  for (; at < size; ++at) out[at] = in[at] < 0x80 ? table[in[at]] : in[at];
}

}  // namespace tokcli
