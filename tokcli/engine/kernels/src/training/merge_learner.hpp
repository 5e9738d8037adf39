// Learns BPE merges. Equal to training.bpe.MergeLearner.
//
// All words lie end to end in one array, a cell for each first symbol. A token keeps its id in its first
// cell and its length in its second and last, so both neighbours are one step away. Each pair lists the
// positions where it has stood, so a merge costs its occurrences and never a word's length.
//
// Most pairs are too rare ever to be merged, so those under a floor are not kept. A pair's count only falls after the
// merge that makes it, so none of them is missed; if the pairs run out, the floor drops and they are found again.
// In language-parity BPE, a learner also applies the merges that other learners choose. It then keeps every pair, and
// the floor only says which of them are in the queue.
#pragma once

#include <array>
#include <memory>
#include <queue>
#include <set>

#include "base/pair_map.hpp"
#include "encoding/encoder.hpp"
#include "training/spellings.hpp"
#include "training/word_counts.hpp"

namespace tokcli {

// Counts the pairs of neighbours in all words, and keeps the counts right from merge to merge.
class MergeLearner {
 public:
  struct Pair {
    u32 left, right;
    u64 count;
  };

  // Words go through `after_cache` and `model` to become their first symbols, which are ids below `lengths.size()`.
  // No merge makes a token whose length is over `max_length`, or joins a pair rarer than `min_count`.
  // `expected_merges` decides only the speed, and so do the `finer` stages, which cut long words into parts that
  // repeat. With `spellings`, ties go to the greatest pair of strings, and any pair can be merged.
  MergeLearner(const WordCounts& counter, const Stages& finer, const Stages& after_cache,
               std::shared_ptr<const Model> model, std::vector<u64> lengths, u64 max_length, u64 min_count,
               u64 expected_merges, std::shared_ptr<const Spellings> spellings, Poll poll)
      : lengths_(std::move(lengths)),
        max_length_(max_length),
        min_count_(std::max<u64>(min_count, 1)),
        poll_(std::move(poll)),
        spellings_(std::move(spellings)),
        queue_(RanksLower{spellings_.get()}) {
    require(!spellings_ || spellings_->size() == lengths_.size(), "a spelling for each id");
    if (!spellings_) return_freed_memory();
    lay_out_words(counter, finer, after_cache, std::move(model));
    floor_ = std::max(min_count_, tokens_ / std::max<u64>(expected_merges, 1) / kFloorDivisor);
    index_pairs();
  }

  // Takes the most frequent pair, and of equals the one with the smallest ids. Its count is zero if none is
  // left. A pair that is taken and not merged does not come again.
  Pair take_best() {
    taken_ = {kNone, kNone};
    while (fill_queue()) {
      const Pair top = queue_.top();
      queue_.pop();
      if (pairs_.find(top.left, top.right)->count == top.count) {
        passed_over_.insert(taken_ = {top.left, top.right});
        return top;
      }
      offer_again(top);
    }
    return {0, 0, 0};
  }

  // The result gets the next id.
  void merge(u32 left, u32 right) {
    const u32 result = static_cast<u32>(lengths_.size());
    const bool was_taken = std::exchange(taken_, {kNone, kNone}) == std::pair{left, right};
    require(was_taken || (spellings_ && left < result && right < result), "not the pair that was last taken");
    require(!spellings_ || spellings_->size() > result, "no spelling for the result");
    if (was_taken) passed_over_.erase({left, right});
    lengths_.push_back(lengths_[left] + lengths_[right]);
    const Record* const found = pairs_.find(left, right);
    if (!found || !found->count) return;
    const Record record = *found;
    require(record.list != kNone, "a pair that cannot be merged");
    before_.begin(lengths_.size());
    after_.begin(lengths_.size());
    tokens_ -= rewrite_cells(record, left, right, result);
    free_list(record);

    for (u32 id : before_.ids) pairs_.prefetch_pair(id, left);
    for (u32 id : after_.ids) pairs_.prefetch_pair(right, id);
    for (u32 id : after_.ids) lose(right, id, after_.totals[id].count);
    // In "abab", the pair (ab, a) is gained by the first merge and lost again by the second.
    after_.totals[left].count -= before_.totals[result].count;
    for (u32 id : before_.ids) lose(id, left, before_.totals[id].count);
    pairs_.find(left, right)->count = 0;
    add_gains(before_, [&](u32 id) { return std::pair{id, result}; });
    add_gains(after_, [&](u32 id) { return std::pair{result, id}; });
  }

  void prefetch_pair(u32 left, u32 right) const { pairs_.prefetch_pair(left, right); }

  // How many tokens the counted text now takes.
  u64 tokens() const { return tokens_; }

 private:
  static constexpr u32 kInterior = 0x80000000, kWordEnd = 0x7FFFFFFF;
  static constexpr u32 kIndexShift = 8;
  static constexpr size_t kBands = 512;
  // In real text the k-th merge joins a pair that occurs more often than the first symbols over k times this.
  static constexpr u64 kFloorDivisor = 150;

  struct Record {
    u64 count;
    u32 list, size;  // of its positions, which ascend; the pair may have left some of them
  };

  // The words before `end`, back to the run before, each occur `count` times.
  struct Run {
    u32 end;
    u64 count;
  };

  // What one merge does on one side, totalled by the neighbour's id.
  struct Neighbours {
    std::vector<Record> totals;
    std::vector<u32> ids;
    Buffer<std::array<u32, 2>> places;

    void begin(size_t vocab_size) {
      for (u32 id : ids) totals[id] = {};
      totals.resize(vocab_size);
      ids.clear();
      places.clear();
    }
    void note(u32 id, u32 position, u64 count) {
      if (totals[id].size++ == 0) ids.push_back(id);
      totals[id].count += count;
      places.push_back({id, position});
    }
  };

  struct RanksLower {
    const Spellings* spellings;

    bool operator()(const Pair& a, const Pair& b) const {
      if (spellings && a.count == b.count) {
        return a.left != b.left ? spellings->is_less(a.left, b.left) : spellings->is_less(a.right, b.right);
      }
      return std::tie(a.count, b.left, b.right) < std::tie(b.count, a.left, a.right);
    }
  };

  // Words of equal count lie together, so a position's count comes from a short list of runs.
  void lay_out_words(const WordCounts& counter, const Stages& finer, const Stages& after_cache,
                     std::shared_ptr<const Model> model) {
    constexpr u64 kRare = 256;
    std::vector<std::vector<std::string_view>> rare(kRare);
    std::vector<std::pair<u64, std::string_view>> common;
    size_t bytes = 0;
    counter.for_each([&](std::string_view word, u64 count) {
      bytes += word.size() + 1;
      if (count < kRare) {
        rare[count].push_back(word);
      } else {
        common.emplace_back(count, word);
      }
    });
    std::ranges::sort(common, {}, &std::pair<u64, std::string_view>::first);

    Block block;
    ModelSpace space;
    space.poll = poll_;
    size_t step = 0;
    prefer_huge_pages(cells_.room(bytes + 1), bytes * sizeof(u32));
    cells_.push_back(kWordEnd);
    auto end_word = [&](size_t first, u64 count) {
      for (size_t at = first; at < cells_.size(); ++at) require(cells_[at] < lengths_.size(), "an unknown id");
      tokens_ += (cells_.size() - first) * count;
      cells_.push_back(kWordEnd);
    };
    const auto encoder =
        finer.empty() ? nullptr
                      : std::make_unique<Encoder>(finer, after_cache, model, std::make_shared<SharedCache>(), poll_);
    auto add = [&](std::string_view counted, u64 count) {
      if ((++step & (kPollMask >> 2)) == 0) poll_();
      if (encoder) {
        const u32 end = static_cast<u32>(counted.size());
        encoder->encode({counted, {&end, 1}, 0, false}, 0, *encoder->cache->table_for(end));
        cells_.append(encoder->ids.data(), encoder->ids.size());
        end_word(cells_.size() - encoder->ids.size(), count);
      } else {
        refine(after_cache, counted, block, [&](std::string_view word) {
          const size_t first = cells_.size();
          model->encode(bytes_of(word), bytes_of(word) + word.size(), cells_, space);
          end_word(first, count);
        });
      }
      if (cells_.size() >= kNone) throw std::overflow_error("distinct words of 4 GiB or more");
      if (runs_.empty() || runs_.back().count != count) runs_.push_back({0, count});
      runs_.back().end = static_cast<u32>(cells_.size());
    };
    for (u64 count = 1; count < kRare; ++count) {
      const auto words = std::move(rare[count]);
      for (size_t i = 0; i < words.size(); ++i) {
        prefetch(words[std::min(i + 16, words.size() - 1)].data());
        add(words[i], count);
      }
    }
    for (auto [count, word] : common) add(word, count);
    for (u32 run = 0; run < runs_.size(); ++run) {
      while (run_index_.size() << kIndexShift < runs_[run].end) run_index_.push_back(run);
    }
  }

  u64 count_at(u32 position) const {
    const Run* run = &runs_[run_index_[position >> kIndexShift]];
    while (position >= run->end) ++run;
    return run->count;
  }

  // There are eight bands for each power of two.
  static size_t band_of(u64 count) {
    const int shift = std::max<int>(std::bit_width(count), 4) - 4;
    return 8 * shift + (count >> shift);
  }

  // Most pairs go stale long before their turn. They wait unsorted, and a whole band is then looked up at once.
  void enqueue(Pair pair) {
    const size_t band = band_of(pair.count);
    band >= band_ ? queue_.push(pair) : waiting_[band].push_back(pair);
  }

  void offer_again(Pair pair) {
    const Record& record = *pairs_.find(pair.left, pair.right);
    record.count >= floor_ ? enqueue({pair.left, pair.right, record.count}) : free_list(record);
  }

  // This is false if no pair is left.
  bool fill_queue() {
    while (queue_.empty()) {
      if (band_) {
        const std::vector<Pair> due = std::move(waiting_[--band_]);
        for (size_t at = 0; at < due.size(); ++at) {
          if (at + 16 < due.size()) pairs_.prefetch_pair(due[at + 16].left, due[at + 16].right);
          offer_again(due[at]);
        }
        continue;
      }
      if (floor_ == min_count_) return false;
      floor_ = std::max(min_count_, floor_ / 16);
      band_ = kBands;
      if (spellings_) {
        pairs_.for_each([&](u32 left, u32 right, const Record& record) { offer(left, right, record); });
      } else {
        index_pairs();
      }
    }
    return true;
  }

  void index_pairs() {
    // Pairs of small ids, which are all pairs in a new byte-level vocabulary, are counted without hashing.
    constexpr u32 kSmall = 320;
    std::vector<Record> small(cells_.size() > kSmall * kSmall ? kSmall * kSmall : 0);
    const u32 bound = small.empty() ? 0 : kSmall;
    auto for_each_position = [&](auto visit) {
      size_t step = 0;
      for (u32 at = 1, next; at + 1 < cells_.size(); at = next) {
        if ((++step & kPollMask) == 0) poll_();
        next = at + 1;
        if (cells_[next] & kInterior) next = at + length_in(cells_[next]);
        const u32 left = cells_[at], right = cells_[next];
        if (left < bound && right < bound) {
          visit(at, small[left * kSmall + right]);
        } else if (left != kWordEnd && right != kWordEnd) {
          visit(at, pairs_.at(left, right));
        }
      }
    };
    lists_.clear();
    pairs_.clear();
    const Run* run = runs_.data();
    for_each_position([&](u32 at, Record& record) {
      while (at >= run->end) ++run;
      record.count += run->count;
      ++record.size;
    });
    auto keep = [&](u32 left, u32 right, Record& record) {
      const bool is_kept = is_eligible(left, right, record.count) && !passed_over_.contains({left, right});
      record.list = is_kept ? new_list(std::exchange(record.size, 0)) : kNone;
      offer(left, right, record);
    };
    auto for_each_small = [&](auto visit) {
      for (u32 at = 0; at < small.size(); ++at) {
        if (small[at].count) visit(at / kSmall, at % kSmall, small[at]);
      }
    };
    pairs_.for_each(keep);
    for_each_small(keep);
    for_each_position([&](u32 at, Record& record) {
      if (record.list != kNone) positions_of(record)[record.size++] = at;
    });
    for_each_small([&](u32 left, u32 right, const Record& record) { pairs_.at(left, right) = record; });
  }

  // Where every pair is kept, most lists are tiny, and they lie end to end in a pool.
  u32* positions_of(const Record& record) const { return spellings_ ? &pool_[record.list] : lists_[record.list].get(); }
  void free_list(const Record& record) {
    if (!spellings_) lists_[record.list].reset();
  }

  u32 new_list(size_t size) {
    if (spellings_) {
      if (pool_.size() + size >= kNone) throw std::overflow_error("billions of pairs");
      pool_.resize(pool_.size() + size);
      return static_cast<u32>(pool_.size() - size);
    }
    if (lists_.size() >= kNone) throw std::overflow_error("billions of distinct pairs");
    lists_.emplace_back(new u32[size]);
    return static_cast<u32>(lists_.size() - 1);
  }

  bool is_eligible(u32 left, u32 right, u64 count) const {
    return count >= (spellings_ ? 1 : floor_) && lengths_[left] + lengths_[right] <= max_length_;
  }

  void offer(u32 left, u32 right, const Record& record) {
    if (record.list == kNone || record.count < floor_ || (spellings_ && passed_over_.contains({left, right}))) return;
    enqueue({left, right, record.count});
  }

  void lose(u32 left, u32 right, u64 count) {
    if (Record* record = pairs_.find(left, right)) record->count -= count;
  }

  static u32 length_in(u32 cell) { return cell & kInterior ? cell & ~kInterior : 1; }

  u64 rewrite_cells(Record record, u32 left, u32 right, u32 result) {
    constexpr u32 kAhead = 24;
    u32* const cells = cells_.data();
    const u32* const positions = positions_of(record);
    u64 merged = 0;
    for (u32 i = 0; i < std::min(kAhead, record.size); ++i) prefetch(cells + positions[i]);
    for (u32 i = 0; i < record.size; ++i) {
      if (i + kAhead < record.size) prefetch(cells + positions[i + kAhead]);
      const u32 first = positions[i];
      if (cells[first] != left) continue;
      const u32 second = first + length_in(cells[first + 1]);
      if (cells[second] != right) continue;
      const u32 previous = first - length_in(cells[first - 1]), next = second + length_in(cells[second + 1]);
      const u64 count = count_at(first);
      if (cells[previous] != kWordEnd) before_.note(cells[previous], previous, count);
      if (cells[next] != kWordEnd) after_.note(cells[next], first, count);
      cells[first] = result;
      cells[first + 1] = cells[second] = cells[next - 1] = kInterior | (next - first);
      merged += count;
    }
    return merged;
  }

  template <class PairWith>
  void add_gains(Neighbours& side, PairWith pair_with) {
    for (u32 id : side.ids) {
      auto [left, right] = pair_with(id);
      Record& total = side.totals[id];
      total.list = is_eligible(left, right, total.count) ? new_list(std::exchange(total.size, 0)) : kNone;
      if (total.list != kNone) pairs_.prefetch_pair(left, right);
    }
    for (auto [id, position] : side.places) {
      Record& total = side.totals[id];
      if (total.list != kNone) positions_of(total)[total.size++] = position;
    }
    for (u32 id : side.ids) {
      if (side.totals[id].list == kNone) continue;
      auto [left, right] = pair_with(id);
      pairs_.at(left, right) = side.totals[id];
      if (side.totals[id].count >= floor_) enqueue({left, right, side.totals[id].count});
    }
  }

  std::vector<u64> lengths_;
  u64 max_length_, min_count_;
  Poll poll_;
  std::shared_ptr<const Spellings> spellings_;
  u64 floor_;
  u64 tokens_ = 0;
  Buffer<u32> cells_;
  std::vector<std::unique_ptr<u32[]>> lists_;
  Buffer<u32> pool_;
  std::pair<u32, u32> taken_{kNone, kNone};
  std::set<std::pair<u32, u32>> passed_over_;  // taken, and not merged
  std::vector<Run> runs_;
  std::vector<u32> run_index_;  // the run at every 256th position
  PairMap<Record> pairs_;
  std::priority_queue<Pair, std::vector<Pair>, RanksLower> queue_;  // counts may be stale, but never too low
  std::array<std::vector<Pair>, kBands> waiting_;                   // those in the bands below `band_`
  size_t band_ = kBands;
  Neighbours before_, after_;
};

}  // namespace tokcli
