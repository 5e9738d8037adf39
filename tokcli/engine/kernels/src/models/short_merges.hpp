// Merges many short words side by side. Each merge waits for a rank from memory, and this way they all wait at once.
#pragma once

#include "base/bits.hpp"
#include "models/merge_ranks.hpp"

namespace tokcli {

// Collects short words, and merges them all in `finish`.
class ShortMerges {
 public:
  static constexpr u32 kMaxSymbols = 254, kRankLimit = 1 << 23;

  // A word is `count` ids, from `first` on in the ids that `finish` gets. They become kNone until then.
  TOKCLI_INLINE void add(u32* symbols, size_t first, u32 count, const MergeRanks& ranks) {
    const MergeRanks::Finder finder = ranks.finder();
    const u32 cell = static_cast<u32>(cells_.size()), size = (count + 2 + kStep - 1) / kStep * kStep;
    Cell* const cells = cells_.room(size);
    Question* question = questions_.room(count);
    cells[0] = {kNone, 0, 1};
    cells[1] = {std::exchange(symbols[0], kNone), 0, 2};
    for (u32 at = 2; at <= count; ++at) {
      cells[at] = {std::exchange(symbols[at - 1], kNone), static_cast<u8>(at - 1), static_cast<u8>(at + 1)};
      *question++ = ask(finder, cells[at - 1].id, cells[at].id, cell, at - 1);
    }
    cells[count + 1].id = kNone;
    cells_.set_end(cells + size);
    questions_.set_end(question);
    words_.push_back({first, cell, count});
  }

  void clear() {
    words_.clear();
    cells_.clear();
    questions_.clear();
  }

  void release() {
    words_.release();
    merging_.release();
    questions_.release();
    cells_.release();
    keys_.release();
  }

  // Each word's ids take the first of the room that its symbols had.
  void finish(u32* ids, const MergeRanks& ranks) {
    if (!words_.size()) return;
    merging_.resize(words_.size());
    keys_.resize(cells_.size());
    questions_.room(words_.size());  // A word has asked at least one, and a round asks two for each.
    merge(ranks.finder(), ranks.results());
    for (const Word& word : words_) {
      const Cell* const cells = &cells_[word.cell];
      u32* out = ids + word.first;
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
    size_t first;
    u32 cell, count;
  };
  struct Merging {
    u32 cell, count, least;  // key
  };
  // A rank that has been sent for: that of a word's cell `at` and the next.
  struct Question {
    MergeRanks::Hashes pair;
    u32 key, at;
  };

  TOKCLI_INLINE static Question ask(const MergeRanks::Finder& finder, u32 left, u32 right, u32 word, u32 at) {
    const MergeRanks::Hashes pair = finder.hashes(left, right);
    finder.send_for(pair);
    return {pair, word + at, at};
  }

  TOKCLI_INLINE static u32 least_of(const u32* keys, u32 count) {
    Lanes least = ~Lanes{}, next;
    const u32* const end = keys + count;
    do {
      for (size_t at = 0; at < kStep; at += kLanes) {
        std::memcpy(&next, keys + at, sizeof next);
        least = next < least ? next : least;
      }
    } while ((keys += kStep) < end);
    u32 lanes[kLanes], result = kNone;
    std::memcpy(lanes, &least, sizeof least);
#pragma GCC unroll 1
    for (const u32 key : lanes) result = std::min(result, key);
    return result;
  }

  // A key is the rank of a cell and the next, above its position. So the least key is the next merge.
  TOKCLI_WITH_AVX2 void merge(MergeRanks::Finder finder, std::span<const u32> results) const {
    const u32 no_merge = static_cast<u32>(finder.none << 8);
    Cell* const all_cells = cells_.data();
    u32* const all_keys = keys_.data();
    Question *const questions = questions_.begin(), *asked = questions_.end();
    Merging *const words = merging_.begin(), *end = words;
    std::ranges::fill(keys_, no_merge);
    for (const Word& word : words_) *end++ = {word.cell, word.count, 0};
    while (words < end) {
      for (const Question& question : std::span(questions, asked)) {
        all_keys[question.key] = finder.find(question.pair) << 8 | question.at;
      }
      Merging* kept = words;
      for (const Merging& word : std::span(words, end)) {
        const u32 cell = word.cell, count = word.count;
        const u32 least = least_of(all_keys + cell, count);
        prefetch(results.data() + std::min<size_t>(least >> 8, results.size()));
        *kept = {cell, count, least};
        kept += least != no_merge;
      }
      end = kept;
      asked = questions;
      for (const auto [cell, count, least] : std::span(words, end)) {
        Cell* const cells = all_cells + cell;
        const u8 at = least & 0xFF, before = cells[at].before, gone = cells[at].after, next = cells[gone].after;
        const u32 result = cells[at].id = results[least >> 8];
        all_keys[cell + gone] = no_merge;
        cells[at].after = next;
        cells[next].before = at;
        *asked++ = ask(finder, cells[before].id, result, cell, before);
        *asked++ = ask(finder, result, cells[next].id, cell, at);
      }
    }
  }

  Buffer<Word> words_;
  Buffer<Merging> merging_;
  Buffer<Question> questions_;
  Buffer<Cell> cells_;
  Buffer<u32> keys_;
};

}  // namespace tokcli
