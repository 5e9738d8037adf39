// A hash table from words to counts.
#pragma once

#include "words/word_key.hpp"

namespace tokcli {

// Counts the words that one thread gives it at a time.
class WordTable {
 public:
  struct Slot {
    WordKey key;  // `high` is zero where the slot is free
    u64 count;
  };

  // The top `shared_bits` of the hash are the same for all words of this table.
  explicit WordTable(int shared_bits = 0) : shared_bits_(shared_bits) {}

  size_t size() const { return size_; }
  size_t long_bytes() const { return long_words_.size(); }
  SlotView<Slot> slots() const { return slots_; }

  // Makes sure that `add` can take so many new words.
  void make_room(size_t words) {
    if ((size_ + words) * 4 <= slots_.size() * 3) return;
    Slots<Slot> old((size_ + words) * 4 / 3 + 1);
    old.swap(slots_);
    for (const Slot& entry : old) {
      if (!entry.key.high) continue;
      Slot* slot = home(entry.key);
      while (slot->key.high) slot = slots_.after(slot);
      *slot = entry;
    }
  }

  Slot* home(WordKey key) const { return slots_.home(key.hash() << shared_bits_); }

  // Calls `visit(index, key, home)` for `count` words, each with 16 readable bytes, whose slots are sent for in
  // batches.
  template <class WordAt, class Visit>
  void for_each_home(size_t count, WordAt word_at, Visit visit) const {
    constexpr size_t kBatch = 64;
    WordKey keys[kBatch];
    for (size_t first = 0; first < count; first += kBatch) {
      const size_t size = std::min(kBatch, count - first);
      for (size_t i = 0; i < size; ++i) {
        const std::string_view word = word_at(first + i);
        const Slot* slot = home(keys[i] = WordKey::of(bytes_of(word), static_cast<u32>(word.size())));
        prefetch(slot);
        prefetch(slot + 2);
      }
      for (size_t i = 0; i < size; ++i) visit(first + i, keys[i], home(keys[i]));
    }
  }

  // The word's slot, or the free one where it would go.
  Slot* probe(WordKey key, Slot* slot, std::string_view word) const {
    for (; slot->key.high; slot = slots_.after(slot)) {
      if (slot->key.low != key.low) continue;
      if (key.is_long() ? slot->key.is_long() && word_of(*slot) == word : slot->key.high == key.high) break;
    }
    return slot;
  }

  void add(WordKey key, Slot* home, std::string_view word, u64 count) {
    Slot* const slot = probe(key, home, word);
    if (slot->key.high) {
      slot->count += count;
      return;
    }
    if (key.is_long()) {
      const u32 size = static_cast<u32>(word.size());
      key.high = WordKey::kLong | (long_words_.size() + sizeof size);
      long_words_.append(reinterpret_cast<const u8*>(&size), sizeof size);
      long_words_.append(bytes_of(word), size);
    }
    *slot = {key, count};
    ++size_;
  }

  std::string_view word_of(const Slot& slot) const {
    if (!slot.key.is_long()) return {reinterpret_cast<const char*>(&slot.key), slot.key.high >> 56};
    const u8* word = &long_words_[slot.key.offset()];
    u32 size;
    std::memcpy(&size, word - sizeof size, sizeof size);
    return view_of(word, word + size);
  }

  template <class Visit>
  void for_each(Visit visit) const {
    // No branch could foresee which slots are taken, so they are found as bits, sixteen at a time.
    for (Slot* slots = slots_.begin(); slots < slots_.end(); slots += 16) {
      u32 taken = 0;
      for (int i = 0; i < 16; ++i) taken |= u32{slots[i].key.high != 0} << i;
      for (; taken; taken &= taken - 1) visit(slots[std::countr_zero(taken)]);
    }
  }

  void swap(WordTable& other) {
    slots_.swap(other.slots_);
    long_words_.swap(other.long_words_);
    std::swap(size_, other.size_);
  }

  void clear() {
    std::ranges::fill(slots_, Slot{});
    long_words_.clear();
    size_ = 0;
  }

 private:
  Slots<Slot> slots_{16};
  Buffer<u8> long_words_;  // each after its size
  size_t size_ = 0;
  int shared_bits_;
};

}  // namespace tokcli
