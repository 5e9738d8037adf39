// How often each word occurs. Equal to kernels.counter.PythonTable, with WordCounter.count.
#pragma once

#include <tuple>

#include "word_table.hpp"

namespace tokcli {

class Counter {
 public:
  explicit Counter(Stages front) : front_(std::move(front)) {}

  void count(const Documents& documents, u64 weight) {
    block_.load(documents);
    run(front_, block_);
    words.for_each_keyed(
        block_, [] {},
        [&](Piece piece, WordKey key, u64 hash) {
          if (piece.is_text()) add(key, hash, &block_.text[piece.begin], piece.size(), weight);
        });
  }

  void add(std::string_view word, u64 count) {
    require(!word.empty() && word.size() < kGapFlag, "a word of no possible size");
    u8 padded[16] = {};
    const u8* bytes = bytes_of(word);
    if (word.size() < sizeof padded) bytes = static_cast<u8*>(std::memcpy(padded, bytes, word.size()));
    WordKey key = WordKey::of(bytes, static_cast<u32>(word.size()));
    add(key, key.hash(), bytes, static_cast<u32>(word.size()), count);
  }

  void absorb(const Counter& other, const Poll& poll) {
    require(&other != this, "a counter cannot absorb itself");
    words.reserve(std::max(words.size(), other.words.size()));
    size_t step = 0;
    other.words.for_each([&](std::string_view word, u64 count) {
      if ((++step & kPollMask) == 0) poll();
      add(word, count);
    });
  }

  void multiply(u64 factor) {
    words.for_each([&](std::string_view, u64& count) { count *= factor; });
  }

  // Of equally frequent words, those first in byte order stay. Returns the total count of those dropped.
  u64 keep_most_frequent(size_t limit) {
    if (words.size() <= limit) return 0;
    auto counted = all();
    std::ranges::nth_element(counted, counted.begin() + limit, [](const Counted& a, const Counted& b) {
      return std::tie(b.count, a.word) < std::tie(a.count, b.word);
    });
    Counter kept({});
    kept.words.reserve(limit);
    u64 dropped = 0;
    for (size_t i = 0; i < counted.size(); ++i) {
      i < limit ? kept.add(counted[i].word, counted[i].count) : void(dropped += counted[i].count);
    }
    words.swap(kept.words);
    return dropped;
  }

  struct Counted {
    std::string_view word;
    u64 count;
  };

  std::vector<Counted> all() const {
    std::vector<Counted> counted;
    counted.reserve(words.size());
    words.for_each([&](std::string_view word, u64 count) { counted.push_back({word, count}); });
    return counted;
  }

  // Calls `visit(word, count)` for the words that the back stages make of the counted ones.
  template <class Visit>
  void for_each_refined(const Stages& back, const Poll& poll, Visit visit) const {
    Block block;
    size_t step = 0;
    words.for_each([&](std::string_view counted, u64 count) {
      if ((++step & (kPollMask >> 2)) == 0) poll();
      refine(back, counted, block, [&](std::string_view word) { visit(word, count); });
    });
  }

  WordTable<u64> words;

 private:
  void add(WordKey key, u64 hash, const u8* word, u32 size, u64 count) {
    auto* slot = words.probe(key, hash, word, size);
    if (slot->key.high) [[likely]] {
      slot->value += count;
    } else {
      words.insert(slot, key, word, size, count);
    }
  }

  Stages front_;
  Block block_;
};

}  // namespace tokcli
