// Merges many short words side by side. Each merge waits for a rank from memory, and this way they all wait at once.
#pragma once

#include "base/bits.hpp"
#include "models/merge_ranks.hpp"

namespace tokcli {

// Collects short words, and merges them all in `finish`.
class ShortMerges {
 public:
  static constexpr u32 kMaxSymbols = 128, kRankLimit = 1 << 23;

  // A word is `count` ids, from `first` on in the ids that `finish` gets.
  void add(const u32* symbols, size_t first, u32 count, const MergeRanks& ranks) {
    const Word word{first, cells_.size(), count, 0};
    const size_t size = word.cell + (count + 2 + kStep - 1) / kStep * kStep;
    cells_.resize(size);
    keys_.resize(size);
    Cell* const cells = &cells_[word.cell];
    cells[0] = {kNone, 0, 1};
    for (u32 at = 1; at <= count; ++at) cells[at] = {symbols[at - 1], static_cast<u8>(at - 1), static_cast<u8>(at + 1)};
    cells[count + 1].id = kNone;
    for (u32 at = 1; at < count; ++at) ranks.prefetch_home(symbols[at - 1], symbols[at]);
    words_.push_back(word);
  }

  void clear() {
    words_.clear();
    cells_.clear();
  }

  void release() {
    words_.release();
    merging_.release();
    cells_.release();
    keys_.release();
  }

  // It leaves kNone after each word's ids, in the room that its symbols had.
  void finish(u32* ids, const MergeRanks& ranks) {
    merging_.clear();
    merging_.append(words_.data(), words_.size());
    merge(merging_.begin(), merging_.end(), cells_.data(), keys_.data(), ranks);
    for (const Word& word : words_) {
      const Cell* const cells = &cells_[word.cell];
      u32* out = ids + word.first;
      std::fill_n(out, word.count, kNone);
      for (u32 at = 1; at <= word.count; at = cells[at].after) *out++ = cells[at].id;
    }
    clear();
  }

 private:
  static constexpr u32 kStep = 16;  // keys are searched so many at a time

  // A word's cells count from 1, between two whose id merges with nothing.
  struct Cell {
    u32 id;
    u8 before, after;
  };
  struct Word {
    size_t first, cell;
    u32 count;
    int least;  // key
  };

  // A key is the rank of a cell and the next, above its position. So the least key is the next merge.
  TOKCLI_WITH_AVX2 static void merge(Word* words, Word* end, Cell* all_cells, int* all_keys, const MergeRanks& ranks) {
    const int no_merge = static_cast<int>(ranks.none() << 8);
    auto look_up = [&](const Word& word, u32 at) {
      const Cell* const cells = all_cells + word.cell;
      all_keys[word.cell + at] = static_cast<int>(ranks.find(cells[at].id, cells[cells[at].after].id) << 8 | at);
    };
    for (Word* word = words; word < end; ++word) {
      for (u32 at = 0; at <= word->count; at += kStep) std::fill_n(all_keys + word->cell + at, kStep, no_merge);
      for (u32 at = 1; at < word->count; ++at) look_up(*word, at);
    }
    while (words < end) {
      Word* kept = words;
      for (const Word* word = words; word < end; ++word) {
        const int* keys = all_keys + word->cell;
        int least = no_merge;
        for (const int* const last = keys + word->count; keys < last; keys += kStep) {
          for (u32 i = 0; i < kStep; ++i) least = std::min(least, keys[i]);
        }
        ranks.prefetch_result(least >> 8);
        *kept = {word->first, word->cell, word->count, least};
        kept += least != no_merge;
      }
      end = kept;
      for (const Word* word = words; word < end; ++word) {
        Cell* const cells = all_cells + word->cell;
        const u8 at = word->least & 0xFF, gone = cells[at].after, next = cells[gone].after;
        const u32 result = cells[at].id = ranks.result(word->least >> 8);
        all_keys[word->cell + gone] = no_merge;
        cells[at].after = next;
        cells[next].before = at;
        ranks.prefetch_home(cells[cells[at].before].id, result);
        ranks.prefetch_home(result, cells[next].id);
      }
      for (const Word* word = words; word < end; ++word) {
        look_up(*word, all_cells[word->cell + (word->least & 0xFF)].before);
        look_up(*word, word->least & 0xFF);
      }
    }
  }

  Buffer<Word> words_, merging_;
  Buffer<Cell> cells_;
  Buffer<int> keys_;
};

}  // namespace tokcli
