// How often each word occurs. Equal to engine.counter.PythonTable.
#pragma once

#include <array>
#include <mutex>
#include <tuple>

#include "words/word_table.hpp"

namespace tokcli {

// Words are dealt out to many tables by their hash. Threads can then add to different ones at once, and only one
// small table at a time has to be held twice while it grows.
class WordCounts {
 public:
  struct Counted {
    std::string_view word;
    u64 count;
  };

  size_t size() const {
    size_t words = 0;
    for (const Shard& shard : shards_) {
      const std::lock_guard locked(shard.lock);
      words += shard.table.size();
    }
    return words;
  }

  void add(std::string_view word, u64 count) {
    require(!word.empty() && word.size() < kMaxText, "a word of no possible size");
    const WordKey key = WordKey::of(word);
    WordTable& table = shards_[shard_of(key)].table;
    table.make_room(1);
    table.add(key, table.home(key), word, count);
  }

  // Several threads may be in this function and in `size` at once, and in no other.
  void add_all(const WordTable& from) {
    std::array<std::vector<const WordTable::Slot*>, kShards> dealt;
    from.for_each([&](const WordTable::Slot& slot) { dealt[shard_of(slot.key)].push_back(&slot); });
    for (size_t number = 0; number < kShards; ++number) {
      if (dealt[number].empty()) continue;
      const std::lock_guard locked(shards_[number].lock);
      WordTable& table = shards_[number].table;
      table.make_room(dealt[number].size());
      for (const auto* slot : dealt[number]) prefetch(table.home(slot->key));
      for (const auto* slot : dealt[number])
        table.add(slot->key, table.home(slot->key), from.word_of(*slot), slot->count);
    }
  }

  // `other` is left in no particular state.
  void absorb(WordCounts& other) {
    require(&other != this, "counts cannot absorb themselves");
    for (size_t number = 0; number < kShards; ++number) {
      WordTable &ours = shards_[number].table, &theirs = other.shards_[number].table;
      if (theirs.size() > ours.size()) ours.swap(theirs);
      add_all(theirs);
    }
  }

  void pack(bool in_order, Buffer<u8>& out, const Poll& poll) const {
    auto write = [&](std::string_view word, u64 count) {
      const u32 size = static_cast<u32>(word.size());
      out.append(reinterpret_cast<const u8*>(&size), sizeof size);
      out.append(reinterpret_cast<const u8*>(&count), sizeof count);
      out.append(bytes_of(word), size);
    };
    if (!in_order) return for_each(write);
    for (auto [word, count] : sorted(poll)) write(word, count);
  }

  void add_packed(std::string_view data, u64 factor) {
    constexpr size_t kHead = sizeof(u32) + sizeof(u64);
    auto for_each_entry = [&](auto visit) {
      for (std::string_view rest = data; !rest.empty();) {
        require(rest.size() > kHead, "not packed counts");
        const u64 size = static_cast<u32>(load64(rest.data())), count = load64(rest.data() + sizeof(u32));
        require(size && count && size <= rest.size() - kHead, "not packed counts");
        visit(rest.substr(kHead, size), count);
        rest.remove_prefix(kHead + size);
      }
    };
    size_t words = 0;
    for_each_entry([&](std::string_view, u64) { ++words; });
    expect(words);
    for_each_entry([&](std::string_view word, u64 count) { add(word, count * factor); });
  }

  void multiply(u64 factor) {
    for (Shard& shard : shards_) shard.table.for_each([&](WordTable::Slot& slot) { slot.count *= factor; });
  }

  // Of equally frequent words, those first in byte order stay. Returns the total count of those dropped.
  u64 keep_most_frequent(size_t limit) {
    if (size() <= limit) return 0;
    auto counted = all();
    std::ranges::nth_element(counted, counted.begin() + limit, [](const Counted& a, const Counted& b) {
      return std::tie(b.count, a.word) < std::tie(a.count, b.word);
    });
    WordCounts kept;
    kept.expect(limit);
    u64 dropped = 0;
    for (size_t i = 0; i < counted.size(); ++i) {
      if (i < limit) {
        kept.add(counted[i].word, counted[i].count);
      } else {
        dropped += counted[i].count;
      }
    }
    for (size_t number = 0; number < kShards; ++number) shards_[number].table.swap(kept.shards_[number].table);
    return dropped;
  }

  // Calls `visit(word, count)`.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const Shard& shard : shards_) {
      shard.table.for_each([&](const WordTable::Slot& slot) { visit(shard.table.word_of(slot), slot.count); });
    }
  }

  std::vector<Counted> all() const {
    std::vector<Counted> counted;
    counted.reserve(size());
    for_each([&](std::string_view word, u64 count) { counted.push_back({word, count}); });
    return counted;
  }

  std::vector<Counted> sorted(const Poll& poll) const {
    auto counted = all();
    size_t step = 0;
    std::ranges::sort(counted, [&](const Counted& a, const Counted& b) {
      if ((++step & kPollMask) == 0) poll();
      return a.word < b.word;
    });
    return counted;
  }

  // Like `for_each`, for the words that the steps after the cache make of the counted ones.
  template <class Visit>
  void for_each_refined(const Stages& after_cache, const Poll& poll, Visit visit) const {
    Block block;
    size_t step = 0;
    for_each([&](std::string_view counted, u64 count) {
      if ((++step & (kPollMask >> 2)) == 0) poll();
      refine(after_cache, counted, block, [&](std::string_view word) { visit(word, count); });
    });
  }

 private:
  static constexpr int kShardBits = 6;
  static constexpr size_t kShards = 1 << kShardBits;

  struct Shard {
    mutable std::mutex lock;
    WordTable table{kShardBits};
  };

  // Words that come in order of their hash would crowd one end of a table that is still growing.
  void expect(size_t words) {
    for (Shard& shard : shards_) shard.table.make_room(words / kShards);
  }

  static size_t shard_of(WordKey key) { return key.hash() >> (64 - kShardBits); }

  std::array<Shard, kShards> shards_;
};

}  // namespace tokcli
