// Totals over counted words. Each function equals its namesake in training/goal.py.
#pragma once

#include "models/model.hpp"
#include "training/word_counts.hpp"

namespace tokcli {

// How often one character occurs in the counted words.
struct CharacterCount {
  u64 total;
  bool has_neighbours;
};

// Indexed by code point.
inline std::vector<CharacterCount> count_characters(const WordCounts& counter, const Stages& after_cache,
                                                    const Poll& poll) {
  std::vector<CharacterCount> counts;
  counter.for_each_refined(after_cache, poll, [&](std::string_view word, u64 count) {
    for (const u8 *at = bytes_of(word), *end = at + word.size(); at < end;) {
      Char next = decode(at, end);
      if (counts.size() <= next.point) counts.resize(next.point + 1);
      counts[next.point].total += count;
      counts[next.point].has_neighbours |= next.size < word.size();
      at += next.size;
    }
  });
  return counts;
}

inline std::vector<u64> count_tokens(const WordCounts& counter, const Stages& after_cache, const Model& model,
                                     size_t vocab_size, const Poll& poll) {
  std::vector<u64> counts(vocab_size);
  Buffer<u32> ids;
  ModelSpace space;
  space.poll = poll;
  counter.for_each_refined(after_cache, poll, [&](std::string_view word, u64 count) {
    ids.clear();
    model.encode(bytes_of(word), bytes_of(word) + word.size(), ids, space);
    for (u32 id : ids) counts.at(id) += count;
  });
  return counts;
}

}  // namespace tokcli
