// A hash table keyed by words. One of up to 15 bytes is its own key, so a probe reads a single slot.
#pragma once

#include "block.hpp"

namespace tokcli {

struct WordKey {
  static constexpr u32 kMaxInline = 15;
  static constexpr u64 kLong = u64{0xFF} << 56;

  // A short word's bytes, with its size in the last. For a long one: its hash, and kLong plus its offset.
  u64 low, high;

  // `word` must have 16 readable bytes.
  static WordKey of(const u8* word, u32 size) {
    if (size > kMaxInline) return {hash_long(word, size), kLong};
    static constexpr u8 kMasks[32] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    const u8* mask = kMasks + 16 - size;
    return {load64(word) & load64(mask), (load64(word + 8) & load64(mask + 8)) | u64{size} << 56};
  }

  bool is_long() const { return high >= kLong; }
  u64 hash() const { return is_long() ? low : mix(low, high); }

 private:
  static u64 mix(u64 first, u64 second) {
    u64 sum = first * 0x9E3779B97F4A7C15 + std::rotl(second * 0xC2B2AE3D27D4EB4F, 31);
    return (sum ^ sum >> 32) * 0xBF58476D1CE4E5B9;
  }

  static u64 hash_long(const u8* word, u32 size) {
    u64 hash = size;
    for (u32 at = 0; at + 8 < size; at += 8) hash = mix(load64(word + at), hash);
    return mix(load64(word + size - 8), hash);
  }
};

template <class Value>
class WordTable {
 public:
  struct Slot {
    WordKey key;  // `high` is zero where the slot is free
    Value value;
  };

  size_t size() const { return count_; }
  size_t long_word_bytes() const { return long_words_.size(); }

  // The word's slot, or the free one where it would go.
  Slot* probe(WordKey key, u64 hash, const u8* word, u32 size) const {
    Slot* slot = slots_.home(hash);
    if (!key.is_long()) [[likely]] {
      while (((slot->key.low ^ key.low) | (slot->key.high ^ key.high)) && slot->key.high) slot = slots_.after(slot);
      return slot;
    }
    for (; slot->key.high; slot = slots_.after(slot)) {
      if (slot->key.low == key.low && slot->key.is_long() && word_of(*slot) == view_of(word, word + size)) break;
    }
    return slot;
  }

  // Fills the free slot that `probe` gave. All slots may move.
  void insert(Slot* slot, WordKey key, const u8* word, u32 size, Value value) {
    if (key.is_long()) {
      key.high = WordKey::kLong | long_words_.size();
      long_words_.append(reinterpret_cast<const u8*>(&size), sizeof size);
      long_words_.append(word, size);
    }
    *slot = {key, value};
    if (++count_ * 2 > slots_.size()) resize(slots_.size() * (slots_.size() < (1 << 18) ? 4 : 2));
  }

  // Words that arrive in another table's order would crowd one end of a smaller table.
  void reserve(size_t words) {
    if (words * 2 > slots_.size()) resize(words * 2);
  }

  std::string_view word_of(const Slot& slot) const {
    if (!slot.key.is_long()) return {reinterpret_cast<const char*>(&slot.key), slot.key.high >> 56};
    const u8* record = &long_words_[slot.key.high & ~WordKey::kLong];
    u32 size;
    std::memcpy(&size, record, sizeof size);
    return view_of(record + sizeof size, record + sizeof size + size);
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (Slot& slot : slots_) {
      if (slot.key.high) visit(word_of(slot), slot.value);
    }
  }

  void swap(WordTable& other) {
    slots_.swap(other.slots_);
    long_words_.swap(other.long_words_);
    std::swap(count_, other.count_);
  }

  void clear() {
    std::ranges::fill(slots_, Slot{});
    long_words_.clear();
    count_ = 0;
  }

  // Calls `visit(piece, key, hash)` for each piece, once the slots of a whole batch are on their way
  // from memory. `before_batch` runs ahead of each batch. The key is valid for text only.
  template <class Before, class Visit>
  void for_each_keyed(const Block& block, Before before_batch, Visit visit) const {
    WordKey keys[kBatch];
    u64 hashes[kBatch];
    const u8* text = block.text.data();
    for (size_t first = 0; first < block.pieces.size(); first += kBatch) {
      const Piece* pieces = &block.pieces[first];
      const size_t count = std::min(kBatch, block.pieces.size() - first);
      for (size_t i = 0; i < count; ++i) {
        Piece piece = pieces[i].is_text() ? pieces[i] : Piece{0, 0};
        keys[i] = WordKey::of(text + piece.begin, piece.size());
        hashes[i] = keys[i].hash();
        prefetch(slots_.home(hashes[i]));
      }
      before_batch();
      for (size_t i = 0; i < count; ++i) visit(pieces[i], keys[i], hashes[i]);
    }
  }

  static constexpr size_t kBatch = 128;

 private:
  void resize(size_t slots) {
    Slots<Slot> old(slots);
    old.swap(slots_);
    for (const Slot& entry : old) {
      if (!entry.key.high) continue;
      Slot* slot = slots_.home(entry.key.hash());
      while (slot->key.high) slot = slots_.after(slot);
      *slot = entry;
    }
  }

  Slots<Slot> slots_{1 << 10};
  Buffer<u8> long_words_;  // each after its size
  size_t count_ = 0;
};

}  // namespace tokcli
