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
  u64 hash() const { return mix(low, is_long() ? kLong : high); }

  // Only the top bits are good, and those are what `Slots` takes.
  static u64 mix(u64 first, u64 second) { return first * kGoldenRatio + second * 0xC2B2AE3D27D4EB4F; }

 private:
  static u64 hash_long(const u8* word, u32 size) {
    u64 hash = size;
    for (u32 at = 0; at + 8 < size; at += 8) hash = std::rotl((hash ^ load64(word + at)) * kGoldenRatio, 29);
    return mix(load64(word + size - 8), hash);
  }
};

// Calls `visit(piece, key, slot)` for each piece with its first slot, which was sent for some pieces earlier.
// What is long or not text gets a key that no slot has.
template <class Slot, class Visit>
inline void for_each_keyed(std::span<const Piece> pieces, const u8* text, SlotView<Slot> slots, Visit visit) {
  constexpr size_t kAhead = 32;
  u64 lows[kAhead], highs[kAhead];
  Slot* homes[kAhead];
  auto prepare = [&](size_t place, Piece piece) {
    const WordKey key = WordKey::of_short(text + piece.begin, std::min(piece.size(), WordKey::kMaxInline + 1));
    lows[place] = key.low;
    highs[place] = key.high;
    prefetch(homes[place] = slots.home(WordKey::mix(key.low, key.high)));
  };
  auto take = [&](size_t place, const Piece& piece) {
    visit(piece, WordKey{lows[place], highs[place]}, *homes[place]);
  };
  const Piece* next = pieces.data();
  size_t left = pieces.size();
  for (size_t place = 0; place < std::min(kAhead, left); ++place) prepare(place, next[place]);
  for (; left >= 2 * kAhead; left -= kAhead, next += kAhead) {
    for (size_t place = 0; place < kAhead; ++place) {
      take(place, next[place]);
      prepare(place, next[place + kAhead]);
    }
  }
  for (size_t at = 0; at < left; ++at) {
    take(at % kAhead, next[at]);
    if (at + kAhead < left) prepare(at % kAhead, next[at + kAhead]);
  }
}

}  // namespace tokcli
