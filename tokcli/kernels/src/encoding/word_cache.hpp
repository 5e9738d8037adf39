// The ids of words that have been seen. Threads share it without locks, so each word is encoded once among them all.
#pragma once

#include <atomic>

#include "base/word_key.hpp"

namespace tokcli {

// Entries are only ever added. A table that is full takes no more, and is replaced as a whole.
class WordCache {
 public:
  static constexpr u32 kInline = 3;

  struct Slot {
    std::atomic<u64> high;  // of the key; zero while the slot is free. It is written last
    std::atomic<u64> low;
    u32 ids[kInline];  // or, if there are more, first where they are in the store
    u32 count;

    // Whether this is the word's slot, and holds its ids itself.
    bool is_usual(WordKey key) const {
      return high.load(std::memory_order_acquire) == key.high && low.load(std::memory_order_relaxed) == key.low &&
             count <= kInline;
    }
    void copy_usual(u32* out) const { std::memcpy(out, ids, sizeof ids + sizeof count); }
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
    if (slot && (key.is_long() || slot->count > kInline)) prefetch(record_of(*slot));
  }

  // Empty if the word is not there.
  std::span<const u32> find(WordKey key, std::string_view word) const {
    for (const Slot* slot = slots_.home(key.hash()); (slot = next_alike(key, slot)); slot = slots_.after(slot)) {
      if (!key.is_long() || long_word_of(*slot) == word) return ids_of(*slot);
    }
    return {};
  }

  // This appends what `find` gave, four ids at a time. Another thread may be writing the next slot or record, so the
  // last four overlap those before them. Fewer than four are in a slot, whose count fills the sixteen bytes.
  static void append_found(std::span<const u32> found, Buffer<u32>& ids) {
    constexpr size_t kStep = kInline + 1;
    u32* const out = ids.room(found.size());
    const size_t last = std::max(found.size(), kStep) - kStep;
    for (size_t at = 0; at < last; at += kStep) std::memcpy(out + at, found.data() + at, kStep * sizeof(u32));
    std::memcpy(out + last, found.data() + last, kStep * sizeof(u32));
    ids.set_end(out + found.size());
  }

  // Two threads may add the same word, which only wastes a slot. Only a long word's text is looked at.
  void add(WordKey key, std::string_view word, std::span<const u32> ids) {
    if (is_full()) return void(refused_.fetch_add(1, std::memory_order_relaxed));
    if (ids.empty()) return;
    const size_t word_room = key.is_long() ? 1 + (word.size() + 3) / 4 : 0;
    const size_t room = word_room + (ids.size() > kInline ? ids.size() : 0);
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
    slot->count = static_cast<u32>(ids.size());
    std::ranges::copy(ids, ids.size() > kInline ? record + word_room : slot->ids);
    slot->low.store(key.low, std::memory_order_relaxed);
    slot->high.store(key.high, std::memory_order_release);
  }

  void add_all(const WordCache& other) {
    for (const Slot& slot : other.slots_) {
      const u64 high = slot.high.load(std::memory_order_acquire);
      if (high <= kTaken) continue;
      const WordKey key{slot.low.load(std::memory_order_relaxed), high};
      add(key, key.is_long() ? other.long_word_of(slot) : "", other.ids_of(slot));
    }
  }

 private:
  static constexpr u64 kTaken = 1;  // no key has this

  static bool take(Slot& slot) {
    u64 free = 0;
    return slot.high.compare_exchange_strong(free, kTaken);
  }

  // The first slot from this one on whose key says that it may be the word's.
  const Slot* next_alike(WordKey key, const Slot* slot) const {
    for (u64 high; (high = slot->high.load(std::memory_order_acquire)); slot = slots_.after(slot)) {
      if (std::min(high, WordKey::kLong) == key.high && slot->low.load(std::memory_order_relaxed) == key.low)
        return slot;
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
    return {slot.count <= kInline ? slot.ids : store_.begin() + slot.ids[0], slot.count};
  }

  Slots<Slot> slots_;
  Slots<u32> store_;  // long words, each after its size, and long rows of ids
  alignas(64) std::atomic<size_t> words_ = 0, stored_ = 0, refused_ = 0;
};

// The table in use. It starts small, since most programs encode little.
class SharedCache {
 public:
  // Threads must take turns at this; they do, since they hold Python's lock.
  std::shared_ptr<WordCache> table_for(size_t bytes) {
    bytes_seen_ += bytes;
    const size_t slots = table_->slots().size();
    const size_t due = bytes_seen_ < kFewBytes ? kLeast : bytes_seen_ < kManyBytes ? kMiddling : kLarge;
    if (due <= slots && !table_->is_outgrown()) return table_;
    if (due >= kLarge) return_freed_memory();
    auto table = std::make_shared<WordCache>(due > slots ? due : std::min(slots * 2, kLargest));
    if (slots < kLargest) {
      table->add_all(*table_);
    } else {
      ++restarts_;
    }
    return table_ = table;
  }

  // This counts the times that the largest table was full, and gave way to an empty one.
  u64 restarts() const { return restarts_; }

 private:
  static constexpr u64 kFewBytes = 1 << 12, kManyBytes = 1 << 19;
  // Slots, each of 32 bytes, with up to 16 more in the store.
  static constexpr size_t kLeast = 1 << 10, kMiddling = 1 << 16, kLarge = 1 << 20, kLargest = 1 << 21;

  std::shared_ptr<WordCache> table_ = std::make_shared<WordCache>(kLeast);
  u64 bytes_seen_ = 0, restarts_ = 0;
};

}  // namespace tokcli
