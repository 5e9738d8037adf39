// The inner loops of Unigram training. Each class equals its namesake in training/unigram.py.
#pragma once

#include <limits>

#include "base/pair_map.hpp"
#include "training/word_counts.hpp"

namespace tokcli {

// Weighted words as code points, end to end, each followed by kNone.
class Words {
 public:
  struct Substring {
    std::span<const u32> text;
    u64 count;
    bool is_maximal;
  };

  // A character outside the alphabet ends a word. Sums of doubles depend on their order, so words are sorted.
  Words(const WordCounts& counter, const Stages& after_cache, const CharSet& alphabet, const Poll& poll) {
    size_t step = 0;
    Block block;
    for (const auto& entry : counter.sorted(poll)) {
      if ((++step & (kPollMask >> 2)) == 0) poll();
      refine(after_cache, entry.word, block, [&](std::string_view word) { add(word, entry.count, &alphabet); });
    }
  }

  explicit Words(const std::vector<std::string_view>& words) {
    for (std::string_view word : words) add(word, 1, nullptr);
  }

  // Calls `visit(start, size, count)` for each word.
  template <class Visit>
  void for_each(const Poll& poll, Visit visit) const {
    size_t start = 0, step = 0;
    for (auto [size, count] : words_) {
      if ((step += size) > kPollMask) step = (poll(), 0);
      visit(start, size, count);
      start += size + 1;
    }
  }

  const u32* points() const { return points_.data(); }

  // A substring can be frequent only if the two that it overlaps are, so lengths are counted in turn.
  std::vector<Substring> frequent_substrings(u32 max_length, u64 min_count, size_t limit, const Poll& poll) const {
    std::vector<Substring> found;
    std::vector<u32> at(points_.begin(), points_.end());  // what starts at each position, at this length
    for (u32 length = 2; length <= max_length; ++length) {
      if (!lengthen(at, length, min_count, found, poll)) break;
    }
    auto comes_first = [](const Substring& a, const Substring& b) {
      auto key = [](const Substring& s) { return std::pair{s.is_maximal, s.count * s.text.size()}; };
      return key(a) != key(b) ? key(a) > key(b) : std::ranges::lexicographical_compare(a.text, b.text);
    };
    limit = std::min(limit, found.size());
    std::ranges::nth_element(found, found.begin() + limit, comes_first);
    found.resize(limit);
    std::ranges::sort(found, comes_first);
    return found;
  }

 private:
  void add(std::string_view word, u64 count, const CharSet* alphabet) {
    size_t start = points_.size();
    auto end_word = [&] {
      if (points_.size() == start) return;
      words_.emplace_back(static_cast<u32>(points_.size() - start), count);
      points_.push_back(kNone);
      start = points_.size();
    };
    for (const u8 *at = bytes_of(word), *end = at + word.size(); at < end;) {
      Char next = decode(at, end);
      !alphabet || alphabet->contains(next.point) ? points_.push_back(next.point) : end_word();
      at += next.size;
    }
    end_word();
    if (points_.size() >= kNone) throw std::overflow_error("distinct words of 4 GiB or more");
  }

  bool lengthen(std::vector<u32>& at, u32 length, u64 min_count, std::vector<Substring>& found,
                const Poll& poll) const {
    struct Candidate {
      u64 count;
      u32 start, head, tail;
    };
    std::vector<Candidate> candidates;
    PairMap<u32> numbers;
    for_each(poll, [&](size_t start, u32 size, u64 count) {
      for (size_t i = start; i + length <= start + size; ++i) {
        u32 head = std::exchange(at[i], kNone), tail = at[i + 1];
        if (head == kNone || tail == kNone) continue;
        u32& number = numbers.at(head, tail);
        if (!number) {
          candidates.push_back({0, static_cast<u32>(i), head, tail});
          number = static_cast<u32>(candidates.size());
        }
        candidates[at[i] = number - 1].count += count;
      }
    });
    const size_t known = found.size();
    std::vector<u32> index(candidates.size(), kNone);
    for (size_t i = 0; i < candidates.size(); ++i) {
      auto [count, start, head, tail] = candidates[i];
      if (count < min_count) continue;
      for (u32 part : {head, tail}) {
        if (length > 2 && found[part].count == count) found[part].is_maximal = false;
      }
      index[i] = static_cast<u32>(found.size());
      found.push_back({{&points_[start], length}, count, true});
    }
    for_each(poll, [&](size_t start, u32 size, u64) {
      for (size_t i = start; i + length <= start + size; ++i) at[i] = at[i] == kNone ? kNone : index[at[i]];
    });
    return found.size() > known;
  }

  Buffer<u32> points_;
  std::vector<std::pair<u32, u64>> words_;  // size and count
};

// Every piece that ends at each position of each word, shortest first.
class Lattice {
 public:
  static constexpr size_t kMaxLength = 32;

  Lattice(std::shared_ptr<const Words> words, const Words& pieces, const Poll& poll) : words_(std::move(words)) {
    struct Edge {
      u32 node, piece;
    };
    PairMap<Edge> backwards;
    u32 nodes = 1;
    pieces.for_each(poll, [&](size_t start, u32 size, u64) {
      require(size <= kMaxLength, "a piece that is too long");
      Edge* edge = nullptr;
      for (size_t i = start + size; i-- > start;) {
        edge = &backwards.at(edge ? edge->node : 0, pieces.points()[i]);
        if (!edge->node) *edge = {nodes++, kNone};
      }
      edge->piece = static_cast<u32>(lengths_.size());
      lengths_.push_back(static_cast<u8>(size));
    });
    words_->for_each(poll, [&](size_t start, u32 size, u64) {
      for (size_t end = start + 1; end <= start + size; ++end) {
        const size_t first = pieces_.size();
        const Edge* edge = nullptr;
        for (size_t i = end; i > start && (edge = backwards.find(edge ? edge->node : 0, words_->points()[--i]));) {
          if (edge->piece != kNone) pieces_.push_back(edge->piece);
        }
        require(pieces_.size() > first && lengths_[pieces_[first]] == 1, "a character that is not a piece");
        ending_.push_back(static_cast<u8>(pieces_.size() - first));
      }
    });
  }

  // The pieces are numbered afresh, in the order given, which must ascend and hold every single character.
  void keep(const std::vector<u32>& kept) {
    std::vector<u32> numbers(lengths_.size(), kNone);
    std::vector<u8> lengths;
    for (u32 piece : kept) {
      numbers.at(piece) = static_cast<u32>(lengths.size());
      lengths.push_back(lengths_[piece]);
    }
    lengths_ = lengths;
    const u32* in = pieces_.begin();
    u32* out = pieces_.begin();
    for (u8& count : ending_) {
      const u32* first = out;
      for (const u32* end = in + count; in < end; out += *out != kNone) *out = numbers[*in++];
      count = static_cast<u8>(out - first);
    }
    pieces_.set_end(out);
  }

  std::vector<double> expected_counts(const std::vector<double>& probabilities, const Poll& poll) const {
    require(probabilities.size() == lengths_.size(), "one probability for each piece");
    std::vector<double> expected(lengths_.size()), shrink, mass, shares;
    const u32* pieces = pieces_.begin();
    const u8* ending = ending_.begin();
    words_->for_each(poll, [&](size_t, u32 size, u64 count) {
      shrink.resize(size + 1);
      shares.clear();
      for (u32 end = 1; end <= size; ++end) {
        double total = 0, scale = 1;
        for (u32 i = 0, length = 1; i < ending[end - 1]; ++i) {
          u32 piece = pieces[shares.size()];
          for (; length < lengths_[piece]; ++length) scale *= shrink[end - length];
          total += shares.emplace_back(probabilities[piece] * scale);
        }
        shrink[end] = 1 / total;
      }
      mass.assign(size + 1, 0);
      mass[size] = static_cast<double>(count);
      size_t edge = shares.size();
      for (u32 end = size; end > 0; --end) {
        const double unit = mass[end] * shrink[end];
        for (u32 i = 0; i < ending[end - 1]; ++i) {
          u32 piece = pieces[--edge];
          expected[piece] += unit * shares[edge];
          mass[end - lengths_[piece]] += unit * shares[edge];
        }
      }
      pieces += shares.size();
      ending += size;
    });
    return expected;
  }

  // For each word, the total score of its best split into two or more pieces.
  std::vector<double> best_splits(const std::vector<double>& scores, const Poll& poll) const {
    require(scores.size() == lengths_.size(), "one score for each piece");
    std::vector<double> splits, best;
    const u32* piece = pieces_.begin();
    const u8* ending = ending_.begin();
    words_->for_each(poll, [&](size_t, u32 size, u64) {
      best.assign(size + 1, -std::numeric_limits<double>::infinity());
      best[0] = 0;
      for (u32 end = 1; end <= size; ++end) {
        for (const u32* last = piece + *ending++; piece < last; ++piece) {
          if (lengths_[*piece] < size) best[end] = std::max(best[end], best[end - lengths_[*piece]] + scores[*piece]);
        }
      }
      splits.push_back(best[size]);
    });
    return splits;
  }

 private:
  std::shared_ptr<const Words> words_;
  std::vector<u8> lengths_;  // of each piece
  Buffer<u32> pieces_;
  Buffer<u8> ending_;  // how many of `pieces_` end at each position
};

}  // namespace tokcli
