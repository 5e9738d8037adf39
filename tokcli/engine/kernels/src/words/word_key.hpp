// Words as keys of hash tables. One of up to 15 bytes is its own key, so a probe reads a single slot.
#pragma once

#include <array>

#include "base/slots.hpp"
#include "stages/block.hpp"

namespace tokcli {

// The 16 bytes by which a hash table knows a word.
struct WordKey {
  static constexpr u32 kMaxInline = 15;
  static constexpr u64 kLong = u64{0xFF} << 56;

  // A short word's bytes, with its size in the last. For a long one: its hash, and kLong plus where a table keeps it.
  u64 low, high;

  // For each of these, `word` must have 16 readable bytes.
  static WordKey of(const u8* word, u32 size) {
    return size > kMaxInline ? WordKey{hash_long(word, size), kLong} : of_short(word, size);
  }

  // A size of 16 gives the key of no word.
  static WordKey of_short(const u8* word, u32 size) {
    struct alignas(32) Shape {
      u64 low_mask, high_mask, size;
    };
    static constexpr auto kShapes = [] {
      std::array<Shape, kMaxInline + 2> shapes{};
      auto mask = [](u64 bytes) { return bytes < 8 ? (u64{1} << 8 * bytes) - 1 : ~u64{0}; };
      for (u64 size = 0; size <= kMaxInline; ++size)
        shapes[size] = {mask(size), size > 8 ? mask(size - 8) : 0, size << 56};
      shapes.back().size = u64{kMaxInline + 1} << 56;
      return shapes;
    }();
    const Shape& shape = kShapes[size];
    return {load64(word) & shape.low_mask, (load64(word + 8) & shape.high_mask) | shape.size};
  }

  static WordKey of(std::string_view word) {
    u8 padded[16] = {};
    if (word.size() < sizeof padded) std::ranges::copy(word, padded);
    return of(word.size() < sizeof padded ? padded : bytes_of(word), static_cast<u32>(word.size()));
  }

  bool is_long() const { return high >= kLong; }
  u64 offset() const { return high & ~kLong; }

  // Only the top 32 bits count, and `Slots` takes those. Four products of 32 bits are what vectors can do.
  u64 hash() const {
    const u64 rest = is_long() ? kLong : high;
    auto term = [](u64 part, u32 factor) {
      return (static_cast<u32>(part) ^ static_cast<u32>(part) >> kFold) * factor;
    };
    return u64{term(low, kFactors[0]) + term(low >> 32, kFactors[1]) + term(rest, kFactors[2]) +
               term(rest >> 32, kFactors[3])}
           << 32;
  }

  static constexpr int kFold = 15;
  static constexpr u32 kFactors[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F};

 private:
  // Most long words have at most 32 bytes, and those take no branch.
  static u64 hash_long(const u8* word, u32 size) {
    auto step = [](u64 hash, const u8* at) {
      return std::rotl((hash ^ load64(at)) * kGoldenRatio + std::rotl(load64(at + 8) * 0xC2B2AE3D27D4EB4F, 31), 29);
    };
    u64 hash = step(size, word);
    for (u32 at = 16; at + 16 < size; at += 16) hash = step(hash, word + at);
    return step(hash, word + size - 16);
  }
};

// The keys of a run of pieces, and their first slots, which have been sent for. What is long or not text gets a key
// that no slot has.
//
// A slot that is not in the processor's cache takes as long as a hundred words do, so the run is longer than that.
// A small table in front of a large one was tried instead: its misses, 6 to 9% of words, cost more than it saved.
template <class Slot>
struct KeyedPieces {
  static constexpr size_t kMost = 256, kStep = 8;

  KeyedPieces(std::span<const Piece> pieces, const u8* text, SlotView<Slot> slots) {
    size_t at = 0;
#ifdef TOKCLI_AVX2
    if (has_wide_vectors()) at = take_by_vectors(pieces, text, slots);
#endif
    for (; at < pieces.size(); ++at) {
      keys[at] = WordKey::of_short(text + pieces[at].begin, std::min(pieces[at].size(), WordKey::kMaxInline + 1));
      prefetch(homes[at] = slots.home(keys[at].hash()));
    }
  }

  alignas(32) WordKey keys[kMost];
  alignas(32) Slot* homes[kMost];

 private:
#ifdef TOKCLI_AVX2
  TOKCLI_INLINE void send_for(size_t first) const {
    for (size_t at = 0; at < kStep; ++at) prefetch(homes[first + at]);
  }

  // A vector holds two keys. This returns the number of pieces done.
  TOKCLI_AVX2 size_t take_by_vectors(std::span<const Piece> pieces, const u8* text, SlotView<Slot> slots) {
    const __m256i factors = _mm256_broadcastsi128_si256(load<__m128i>(WordKey::kFactors));
    const __m256i places =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
    const __m256i last_byte = _mm256_cmpeq_epi8(places, _mm256_set1_epi8(15));
    const __m256i first_slot = _mm256_set1_epi64x(reinterpret_cast<std::intptr_t>(slots.begin()));
    const __m128i unused_bits = _mm_cvtsi32_si128(32 - std::countr_zero(slots.size()));
    size_t at = 0;
    for (; at + kStep <= pieces.size(); at += kStep) {
      __m256i terms[kStep / 2];
      for (size_t half = 0; half < kStep; half += 4) {
        const Piece* const four = &pieces[at + half];
        const __m256i bounds = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(four));
        const __m256i sizes = _mm256_min_epu32(_mm256_sub_epi32(_mm256_srli_epi64(bounds, 32), bounds),
                                               _mm256_set1_epi32(WordKey::kMaxInline + 1));
        for (int i = 0; i < 2; ++i) {
          const __m256i size = _mm256_shuffle_epi8(sizes, _mm256_set1_epi8(static_cast<char>(8 * i)));
          const __m256i bytes =
              _mm256_set_m128i(load<__m128i>(text + four[i + 2].begin), load<__m128i>(text + four[i].begin));
          const __m256i two = _mm256_blendv_epi8(bytes & _mm256_cmpgt_epi8(size, places), size, last_byte);
          _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(&keys[at + half + i + 2]),
                               reinterpret_cast<__m128i*>(&keys[at + half + i]), two);
          terms[half / 2 + i] = _mm256_mullo_epi32(two ^ _mm256_srli_epi32(two, WordKey::kFold), factors);
        }
      }
      // The sums come out in the order 0 1 4 5 2 3 6 7, and spreading them to 64 bits puts them right.
      const __m256i sums =
          _mm256_hadd_epi32(_mm256_hadd_epi32(terms[0], terms[1]), _mm256_hadd_epi32(terms[2], terms[3]));
      const __m256i numbers = _mm256_srl_epi32(sums, unused_bits), size = _mm256_set1_epi64x(sizeof(Slot));
      auto* const out = reinterpret_cast<__m256i*>(&homes[at]);
      _mm256_store_si256(out, first_slot + _mm256_mul_epu32(_mm256_unpacklo_epi32(numbers, numbers), size));
      _mm256_store_si256(out + 1, first_slot + _mm256_mul_epu32(_mm256_unpackhi_epi32(numbers, numbers), size));
      if (at) send_for(at - kStep);
    }
    if (at) send_for(at - kStep);
    return at;
  }
#endif
};

// Calls `visit(piece, key, slot)` for each piece, with its first slot.
template <class Slot, class Visit>
inline void for_each_keyed(std::span<const Piece> pieces, const u8* text, SlotView<Slot> slots, Visit visit) {
  constexpr size_t kMost = KeyedPieces<Slot>::kMost;
  for (size_t first = 0; first < pieces.size(); first += kMost) {
    const auto some = pieces.subspan(first, std::min(kMost, pieces.size() - first));
    const KeyedPieces keyed(some, text, slots);
    const size_t count = some.size();
#pragma GCC unroll 4
    for (size_t at = 0; at < count; ++at) visit(some[at], keyed.keys[at], *keyed.homes[at]);
  }
}

}  // namespace tokcli
