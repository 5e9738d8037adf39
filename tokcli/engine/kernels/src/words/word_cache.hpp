// The ids of words that have been seen. Threads share it without locks, so each word is encoded once among them all.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/fork_safe_lock.hpp"
#include "words/word_key.hpp"

namespace tokcli {

// Entries are only ever added. A table that is full takes no more, and is replaced as a whole.
class WordCache {
 public:
  static constexpr u32 kInline = 4;
  static constexpr u32 kStoredStep = 8;  // Ids in the store may be read so many at a time.

  struct Slot {
    // This is the key's `high`, and is zero while the slot is free. It is written last. Its top three bits hold the
    // number of ids, or kStored. A long word's key has all three set anyway.
    std::atomic<u64> high;
    std::atomic<u64> low;
    u32 ids[kInline];  // or else their place in the store, their number, and the size of a long word

    // This is from 1 to kInline if the slot is a short word's and holds its ids, and kStored if the store does.
    u64 count_for(WordKey key) const {
      const u64 count = std::rotl(high.load(std::memory_order_acquire) ^ key.high, 64 - kCountShift);
      return low.load(std::memory_order_relaxed) == key.low ? count : 0;
    }
    u64 count() const { return high.load(std::memory_order_relaxed) >> kCountShift; }
    void copy_usual(u32* out) const { std::memcpy(out, ids, sizeof ids); }
  };

  // A word's search starts at a line of the processor's cache, and nearly always ends in it.
  struct Line {
    Slot slots[2];

    const Slot& likeliest(WordKey key) const { return slots[slots[0].low.load(std::memory_order_relaxed) != key.low]; }
  };

  struct Entry {
    WordKey key;
    std::string_view word;  // Only a long word's text is looked at.
    std::span<const u32> ids;
  };

  static constexpr u64 kStored = 7;

  explicit WordCache(size_t slots) : lines_(slots / 2), store_(std::min(slots * 8, kLargestStore)) {}

  SlotView<Line> lines() const { return lines_; }
  size_t size() const { return lines_.size() * 2; }
  bool is_full() const { return words_.load(std::memory_order_relaxed) * 8 > size() * 5 || is_store_full(); }
  bool is_crowded() const { return words_.load(std::memory_order_relaxed) * 16 > size() * 9 || is_store_full(); }

  // The words that it had no room for have cost about as much as a new table would.
  bool is_outgrown() const { return refused_.load(std::memory_order_relaxed) > size() / 4; }

  // What `find` is going to need for a long word, in two steps.
  void prefetch_lines(WordKey key) const {
    prefetch(lines_.home(key.hash()));
    prefetch(lines_.home(key.hash()) + 1);
  }
  void prefetch_record(WordKey key) const {
    const Slot& slot = lines_.home(key.hash())->likeliest(key);
    const u64 high = slot.high.load(std::memory_order_relaxed);
    const u32* const record = store_.begin() + (high >= WordKey::kLong ? high & ~WordKey::kLong : 0);
    prefetch(record);
    prefetch(record + kStoredStep);
  }

  std::span<const u32> stored_ids(const Slot& slot) const { return {store_.begin() + slot.ids[0], slot.ids[1]}; }
  bool is_in_store(std::span<const u32> ids) const { return ids.data() >= store_.begin() && ids.data() < store_.end(); }

  // Empty if the word is not there.
  TOKCLI_INLINE std::span<const u32> find(WordKey key, std::string_view word) const {
    for (const Line* line = lines_.home(key.hash());; line = lines_.after(line)) {
      // Which of a line's slots has the word cannot be predicted, so the likeliest comes first.
      const Slot& likeliest = line->likeliest(key);
      if (holds(likeliest, key, word)) return ids_of(likeliest);
      if (!line->slots[1].high.load(std::memory_order_relaxed)) return {};
      if (holds(line->slots[1], key, word)) return ids_of(line->slots[1]);
    }
  }

  void add(WordKey key, std::string_view word, std::span<const u32> ids) { add(std::array{Entry{key, word, ids}}); }

  // Two threads may add the same word, which only wastes a slot. The room for all of them is claimed at once.
  void add(std::span<const Entry> entries) {
    if (is_full()) {
      refused_.fetch_add(entries.size(), std::memory_order_relaxed);
      return;
    }
    size_t room = 0;
    for (const Entry& entry : entries) room += room_for(entry);
    size_t at = room ? stored_.fetch_add(room, std::memory_order_relaxed) : 0;
    const size_t words = words_.fetch_add(entries.size(), std::memory_order_relaxed) + entries.size();
    if (at + room > store_.size() || words * 8 > size() * 7) return;
    for (const Entry& entry : entries) {
      if (!entry.ids.empty()) write(entry, std::exchange(at, at + room_for(entry)));
    }
  }

  // It takes the words with at most `most_ids`, until it is `eighths` full.
  void add_all(const WordCache& other, size_t most_ids = kNone, size_t eighths = 8) {
    std::vector<Entry> entries;
    for (const Line& line : other.lines_) {
      for (const Slot& slot : line.slots) {
        const u64 high = slot.high.load(std::memory_order_acquire);
        if (high <= kTaken || other.ids_of(slot).size() > most_ids) continue;
        const WordKey key{slot.low.load(std::memory_order_relaxed), key_in(high)};
        entries.push_back({key, key.is_long() ? other.long_word_of(slot) : "", other.ids_of(slot)});
        if (key.is_long()) prefetch(entries.back().ids.data());
      }
      if (entries.size() < 128 && &line + 1 < other.lines_.end()) continue;
      if (words_.load(std::memory_order_relaxed) * 8 > size() * eighths) return;
      add(entries);
      entries.clear();
    }
  }

 private:
  static constexpr u64 kTaken = 1;  // no key has this
  static constexpr int kCountShift = 61;
  static constexpr size_t kLargestStore = 1 << 23;

  static u64 key_in(u64 high) { return high >= WordKey::kLong ? WordKey::kLong : high & ~(kStored << kCountShift); }

  static size_t room_for(const Entry& entry) {
    const size_t count = entry.ids.size(), word = entry.key.is_long() ? (entry.word.size() + 3) / 4 : 0;
    return word || count > kInline ? std::max(count + word, (count + kStoredStep - 1) / kStoredStep * kStoredStep) : 0;
  }

  bool is_store_full() const { return stored_.load(std::memory_order_relaxed) > store_.size(); }

  void write(const Entry& entry, size_t at) {
    auto [key, word, ids] = entry;
    Slot& slot = take_slot(key);
    const bool is_stored = key.is_long() || ids.size() > kInline;
    if (is_stored) {
      u32* const after_ids = std::ranges::copy(ids, store_.begin() + at).out;
      if (key.is_long()) std::memcpy(after_ids, word.data(), word.size());
      slot.ids[0] = static_cast<u32>(at);
      slot.ids[1] = static_cast<u32>(ids.size());
      slot.ids[2] = static_cast<u32>(word.size());
    } else {
      for (size_t i = 0; i < kInline; ++i) slot.ids[i] = ids[std::min(i, ids.size() - 1)] & -u32{i < ids.size()};
    }
    slot.low.store(key.low, std::memory_order_relaxed);
    const u64 high = key.is_long() ? WordKey::kLong | at : key.high;
    slot.high.store(high | (is_stored ? kStored : u64{ids.size()}) << kCountShift, std::memory_order_release);
  }

  Slot& take_slot(WordKey key) {
    for (Line* line = lines_.home(key.hash());;) {
      Slot& slot = line->slots[line->slots[0].high.load(std::memory_order_relaxed) != 0];
      u64 free = 0;
      if (!slot.high.load(std::memory_order_relaxed) && slot.high.compare_exchange_strong(free, kTaken)) return slot;
      if (&slot != line->slots) line = lines_.after(line);
    }
  }

  TOKCLI_INLINE bool holds(const Slot& slot, WordKey key, std::string_view word) const {
    const u64 high = slot.high.load(std::memory_order_acquire);
    if (slot.low.load(std::memory_order_relaxed) != key.low || key_in(high) != key.high) return false;
    return !key.is_long() || are_same_long_words(long_word_of(slot), word);
  }

  static bool are_same_long_words(std::string_view one, std::string_view other) {
    if (one.size() != other.size() || one.size() > 32) return one == other;
    auto differ = [&](size_t at) { return load64(one.data() + at) ^ load64(other.data() + at); };
    return !(differ(0) | differ(8) | differ(one.size() - 16) | differ(one.size() - 8));
  }

  std::string_view long_word_of(const Slot& slot) const {
    return {reinterpret_cast<const char*>(store_.begin() + slot.ids[0] + slot.ids[1]), slot.ids[2]};
  }
  std::span<const u32> ids_of(const Slot& slot) const {
    return slot.count() == kStored ? stored_ids(slot) : std::span(slot.ids, static_cast<size_t>(slot.count()));
  }

  Slots<Line> lines_;
  Slots<u32> store_;  // long rows of ids, and the ids of long words, each with the word after them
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
    const size_t slots = old->size();
    // Only a large job has blocks of a MiB, and it would soon outgrow a smaller table.
    const size_t for_block = bytes < kManyBytes ? kMiddling : bytes < kManyBytes * 3 / 2 ? kLarge : 4 * kLarge;
    const size_t due = bytes_seen_ < kFewBytes ? kLeast : for_block;
    const bool is_outgrown = 2 * slots < kLargest ? old->is_crowded() : old->is_outgrown();
    if (is_growing_ || (due <= slots && !is_outgrown)) return old;
    is_growing_ = true;
    locked.unlock();
    const size_t size = std::max(due, std::min(slots * 4, kLargest));
    if (size > kLarge && slots >= kLarge) return_freed_memory();
    const auto table = std::make_shared<WordCache>(size);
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
  // Slots, each of 32 bytes. A table is first touched all over, so a larger one than the words need costs time.
  static constexpr size_t kLeast = 1 << 10, kMiddling = 1 << 16, kLarge = 1 << 18, kLargest = 1 << 21;

  std::shared_ptr<WordCache> table_ = std::make_shared<WordCache>(kLeast);
  ForkSafeLock lock_;
  u64 bytes_seen_ = 0;
  bool is_growing_ = false;
  std::atomic<u64> restarts_ = 0;
};

}  // namespace tokcli
