// How often each word occurs. Equal to kernels.counter.PythonCounter.
#pragma once

#include "word_table.hpp"

namespace tokcli {

class Counter {
 public:
  explicit Counter(Stages front) : front_(std::move(front)) {}

  void count(const Documents& documents) {
    block_.load(documents);
    run(front_, block_);
    words.for_each_keyed(block_, [] {}, [&](Piece piece, WordKey key, u64 hash) {
      if (piece.is_text()) add(key, hash, &block_.text[piece.begin], piece.size(), 1);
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
