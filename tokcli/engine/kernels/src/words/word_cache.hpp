// The ids of words that have been seen. Threads share it without locks, so each word is encoded once among them all.
#pragma once

#include <atomic>
#include <mutex>

#include "base/fork_safe_lock.hpp"
#include "words/word_key.hpp"

namespace tokcli {

// Entries are only ever added. A table that is full takes no more, and is replaced as a whole.
class WordCache {
 public:
  static constexpr u32 kInline = 4;

  struct Slot {
    // This is the key's `high`, and is zero while the slot is free. It is written last. Its top three bits hold the
    // number of ids, or kStored. A long word's key has all three set anyway.
    std::atomic<u64> high;
    std::atomic<u64> low;
    u32 ids[kInline];  // or else their place in the store, and their number

    // This is from 1 to kInline only if the slot is the word's, and holds its ids itself.
    u64 count_for(WordKey key) const {
      const u64 count = std::rotl(high.load(std::memory_order_acquire) ^ key.high, 64 - kCountShift);
      return low.load(std::memory_order_relaxed) == key.low ? count : 0;
    }
    u64 count() const { return high.load(std::memory_order_relaxed) >> kCountShift; }
    void copy_usual(u32* out) const { std::memcpy(out, ids, sizeof ids); }
  };

  explicit WordCache(size_t slots) : slots_(slots), store_(slots * 4) {}

  SlotView<Slot> slots() const { return slots_; }
  bool is_full() const {
    return words_.load(std::memory_order_relaxed) * 8 > slots_.size() * 5 ||
           stored_.load(std::memory_order_relaxed) > store_.size();
  }

  // The words that it had no room for have cost about as much as a new table would.
  bool is_outgrown() const { return refused_.load(std::memory_order_relaxed) > slots_.size() / 4; }

  // What `find` is going to need, in two steps.
  void prefetch_slots(WordKey key) const {
    prefetch(slots_.home(key.hash()));
    prefetch(slots_.home(key.hash()) + 2);
  }
  void prefetch_record(WordKey key) const {
    const Slot* slot = next_alike(key, slots_.home(key.hash()));
    if (slot && slot->count() == kStored) prefetch(record_of(*slot));
  }

  // Empty if the word is not there.
  std::span<const u32> find(WordKey key, std::string_view word) const {
    for (const Slot* slot = slots_.home(key.hash()); (slot = next_alike(key, slot)); slot = slots_.after(slot)) {
      if (!key.is_long() || long_word_of(*slot) == word) return ids_of(*slot);
    }
    return {};
  }

  // This appends what `find` gave, four ids at a time. Another thread may be writing the next slot or record, so the
  // last four overlap those before them. Fewer than four always have the room of four.
  static void append_found(std::span<const u32> found, Buffer<u32>& ids) {
    constexpr size_t kStep = kInline;
    u32* const out = ids.room(found.size());
    const size_t last = std::max(found.size(), kStep) - kStep;
    for (size_t at = 0; at < last; at += kStep) std::memcpy(out + at, found.data() + at, kStep * sizeof(u32));
    std::memcpy(out + last, found.data() + last, kStep * sizeof(u32));
    ids.set_end(out + found.size());
  }

  // Two threads may add the same word, which only wastes a slot. Only a long word's text is looked at.
  void add(WordKey key, std::string_view word, std::span<const u32> ids) {
    if (is_full()) {
      refused_.fetch_add(1, std::memory_order_relaxed);
      return;
    }
    if (ids.empty()) return;
    const size_t word_room = key.is_long() ? 1 + (word.size() + 3) / 4 : 0;
    const bool is_stored = key.is_long() || ids.size() > kInline;
    const size_t room = is_stored ? word_room + std::max<size_t>(ids.size(), kInline) : 0;
    const size_t at = room ? stored_.fetch_add(room, std::memory_order_relaxed) : 0;
    if (at + room > store_.size() || words_.fetch_add(1, std::memory_order_relaxed) * 8 > slots_.size() * 7) return;
    u32* const record = store_.begin() + at;
    Slot* slot = slots_.home(key.hash());
    while (slot->high.load(std::memory_order_relaxed) || !take(*slot)) slot = slots_.after(slot);
    if (key.is_long()) {
      key.high = WordKey::kLong | at;
      record[0] = static_cast<u32>(word.size());
      std::memcpy(record + 1, word.data(), word.size());
    }
    slot->ids[0] = static_cast<u32>(at + word_room);
    slot->ids[1] = static_cast<u32>(ids.size());
    std::ranges::copy(ids, is_stored ? record + word_room : slot->ids);
    slot->low.store(key.low, std::memory_order_relaxed);
    slot->high.store(key.high | (is_stored ? kStored : u64{ids.size()}) << kCountShift, std::memory_order_release);
  }

  // It takes the words with at most `most_ids`, until it is `eighths` full.
  void add_all(const WordCache& other, size_t most_ids = kNone, size_t eighths = 8) {
    for (const Slot& slot : other.slots_) {
      const u64 high = slot.high.load(std::memory_order_acquire);
      if (high <= kTaken || other.ids_of(slot).size() > most_ids) continue;
      if (words_.load(std::memory_order_relaxed) * 8 > slots_.size() * eighths) return;
      const WordKey key{slot.low.load(std::memory_order_relaxed), key_in(high)};
      add(key, key.is_long() ? other.long_word_of(slot) : "", other.ids_of(slot));
    }
  }

 private:
  static constexpr u64 kTaken = 1;  // no key has this

  static constexpr int kCountShift = 61;
  static constexpr u64 kStored = 7;

  static u64 key_in(u64 high) { return high >= WordKey::kLong ? WordKey::kLong : high & ~(kStored << kCountShift); }

  static bool take(Slot& slot) {
    u64 free = 0;
    return slot.high.compare_exchange_strong(free, kTaken);
  }

  // The first slot from this one on whose key says that it may be the word's.
  const Slot* next_alike(WordKey key, const Slot* slot) const {
    for (u64 high; (high = slot->high.load(std::memory_order_acquire)); slot = slots_.after(slot)) {
      if (key_in(high) == key.high && slot->low.load(std::memory_order_relaxed) == key.low) return slot;
    }
    return nullptr;
  }

  const u32* record_of(const Slot& slot) const {
    const WordKey key{0, slot.high.load(std::memory_order_relaxed)};
    return store_.begin() + (key.is_long() ? key.offset() : slot.ids[0]);
  }
  std::string_view long_word_of(const Slot& slot) const {
    return {reinterpret_cast<const char*>(record_of(slot) + 1), *record_of(slot)};
  }
  std::span<const u32> ids_of(const Slot& slot) const {
    if (slot.count() == kStored) return {store_.begin() + slot.ids[0], slot.ids[1]};
    return {slot.ids, static_cast<size_t>(slot.count())};
  }

  Slots<Slot> slots_;
  Slots<u32> store_;  // long words, each after its size, and long rows of ids
  alignas(64) std::atomic<size_t> words_ = 0, stored_ = 0, refused_ = 0;
};

// The table in use. It starts small, since most programs encode little.
class SharedCache {
 public:
  // While one thread makes the next table, the others go on with the old one.
  std::shared_ptr<WordCache> table_for(size_t bytes) {
    std::unique_lock locked(lock_);
    bytes_seen_ += bytes;
    const auto old = table_;
    const size_t slots = old->slots().size();
    const size_t due = bytes_seen_ < kFewBytes ? kLeast : bytes_seen_ < kManyBytes ? kMiddling : kLarge;
    if (is_growing_ || (due <= slots && !old->is_outgrown())) return old;
    is_growing_ = true;
    locked.unlock();
    if (due >= kLarge) return_freed_memory();
    const auto table = std::make_shared<WordCache>(due > slots ? due : std::min(slots * 2, kLargest));
    if (slots < kLargest) {
      table->add_all(*old);
    } else {
      table->add_all(*old, 1, 2);  // The words of one token are the common ones.
      ++restarts_;
    }
    locked.lock();
    is_growing_ = false;
    return table_ = table;
  }

  // This counts the times that the largest table was full, and kept only its common words.
  u64 restarts() const { return restarts_; }

 private:
  static constexpr u64 kFewBytes = 1 << 12, kManyBytes = 1 << 19;
  // Slots, each of 32 bytes, with up to 16 more in the store.
  static constexpr size_t kLeast = 1 << 10, kMiddling = 1 << 16, kLarge = 1 << 20, kLargest = 1 << 21;

  std::shared_ptr<WordCache> table_ = std::make_shared<WordCache>(kLeast);
  ForkSafeLock lock_;
  u64 bytes_seen_ = 0;
  bool is_growing_ = false;
  std::atomic<u64> restarts_ = 0;
};

}  // namespace tokcli
