// Learns BPE merges. Equal to training.merges.MergeLearner.
//
// All words lie end to end in one array, a cell for each first symbol. A token keeps its id in its first
// cell and its length in its second and last, so both neighbours are one step away. Each pair lists the
// positions where it has stood, so a merge costs its occurrences and never a word's length.
#pragma once

#include <array>
#include <queue>

#include "counter.hpp"
#include "model.hpp"

namespace tokcli {

class MergeLearner {
 public:
  struct Pair {
    u32 left, right;
    u64 count;
  };

  // Words go through `back` and `model` to become their first symbols, which are ids below `lengths.size()`.
  // No merge makes a token whose length is over `max_length`, or joins a pair rarer than `min_count`.
  MergeLearner(const Counter& counter, const Stages& back, const Model& model, std::vector<u64> lengths, u64 max_length,
               u64 min_count, const Poll& poll)
      : lengths_(std::move(lengths)), max_length_(max_length), min_count_(std::max<u64>(min_count, 1)) {
    lay_out_words(counter, back, model, poll);
    index_pairs(poll);
  }

  // Takes the most frequent pair, and of equals the one with the smallest ids. Its count is zero if none is
  // left. A pair that is taken and not merged does not come again.
  Pair take_best() {
    while (!queue_.empty()) {
      Pair top = queue_.top();
      queue_.pop();
      u64 count = pairs_.find(top.left, top.right)->count;
      if (count == top.count) return top;
      if (count >= min_count_) queue_.push({top.left, top.right, count});
    }
    return {0, 0, 0};
  }

  // The result gets the next id.
  void merge(u32 left, u32 right) {
    const Record* record = pairs_.find(left, right);
    require(record, "not a possible merge");
    const u32 result = static_cast<u32>(lengths_.size());
    lengths_.push_back(lengths_[left] + lengths_[right]);
    before_.begin(lengths_.size());
    after_.begin(lengths_.size());
    tokens_ -= rewrite_cells(*record, left, right, result);

    for (u32 id : before_.ids) pairs_.prefetch_pair(id, left);
    for (u32 id : after_.ids) pairs_.prefetch_pair(right, id);
    for (u32 id : after_.ids) lose(right, id, after_.totals[id].count);
    // In "abab", the pair (ab, a) is gained by the first merge and lost again by the second.
    after_.totals[left].count -= before_.totals[result].count;
    for (u32 id : before_.ids) lose(id, left, before_.totals[id].count);
    add_gains(before_, [&](u32 id) { return std::pair{id, result}; });
    add_gains(after_, [&](u32 id) { return std::pair{result, id}; });
  }

  // How many tokens the counted text now takes.
  u64 tokens() const { return tokens_; }

 private:
  static constexpr u32 kInterior = 0x80000000, kWordEnd = 0x7FFFFFFF;
  static constexpr u32 kIndexShift = 8;

  struct Record {
    u64 count;
    u64 offset;  // of its positions, which ascend; the pair may have left some of them
    u32 size;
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
    bool operator()(const Pair& a, const Pair& b) const {
      return std::tie(a.count, b.left, b.right) < std::tie(b.count, a.left, a.right);
    }
  };

  // Words of equal count lie together, so a position's count comes from a short list of runs.
  void lay_out_words(const Counter& counter, const Stages& back, const Model& model, const Poll& poll) {
    constexpr u64 kRare = 256;
    std::vector<std::vector<std::string_view>> rare(kRare);
    std::vector<std::pair<u64, std::string_view>> common;
    counter.words.for_each([&](std::string_view word, u64 count) {
      count < kRare ? rare[count].push_back(word) : void(common.emplace_back(count, word));
    });
    std::ranges::sort(common, {}, &std::pair<u64, std::string_view>::first);

    Block block;
    ModelSpace space;
    space.poll = poll;
    size_t step = 0;
    cells_.push_back(kWordEnd);
    auto add = [&](std::string_view counted, u64 count) {
      if ((++step & (kPollMask >> 2)) == 0) poll();
      refine(back, counted, block, [&](std::string_view word) {
        size_t first = cells_.size();
        model.encode(bytes_of(word), bytes_of(word) + word.size(), cells_, space);
        for (size_t at = first; at < cells_.size(); ++at) require(cells_[at] < lengths_.size(), "an unknown id");
        tokens_ += (cells_.size() - first) * count;
        cells_.push_back(kWordEnd);
      });
      if (cells_.size() >= kNone) throw std::overflow_error("distinct words of 4 GiB or more");
      if (runs_.empty() || runs_.back().count != count) runs_.push_back({0, count});
      runs_.back().end = static_cast<u32>(cells_.size());
    };
    for (u64 count = 1; count < kRare; ++count) {
      for (std::string_view word : rare[count]) add(word, count);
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

  void index_pairs(const Poll& poll) {
    auto for_each_position = [&](auto visit) {
      for (u32 at = 1; at + 1 < cells_.size(); ++at) {
        if ((at & kPollMask) == 0) poll();
        if (cells_[at] != kWordEnd && cells_[at + 1] != kWordEnd) visit(at, pairs_.at(cells_[at], cells_[at + 1]));
      }
    };
    for_each_position([&](u32 at, Record& record) {
      record.count += count_at(at);
      ++record.size;
    });
    pairs_.for_each([&](u32 left, u32 right, Record& record) {
      record.offset = positions_.size();
      positions_.resize(record.offset + std::exchange(record.size, 0));
      if (is_eligible(left, right, record.count)) queue_.push({left, right, record.count});
    });
    for_each_position([&](u32 at, Record& record) { positions_[record.offset + record.size++] = at; });
  }

  // A pair's count only falls after the merge that makes it, so one that is not eligible never will be.
  bool is_eligible(u32 left, u32 right, u64 count) const {
    return count >= min_count_ && lengths_[left] + lengths_[right] <= max_length_;
  }

  void lose(u32 left, u32 right, u64 count) {
    if (Record* record = pairs_.find(left, right)) record->count -= count;
  }

  static u32 length_in(u32 cell) { return cell & kInterior ? cell & ~kInterior : 1; }

  u64 rewrite_cells(Record record, u32 left, u32 right, u32 result) {
    constexpr u32 kAhead = 12;
    u32* const cells = cells_.data();
    const u32* const positions = &positions_[record.offset];
    u64 merged = 0;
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
    constexpr u64 kDiscarded = ~u64{0};
    for (u32 id : side.ids) {
      auto [left, right] = pair_with(id);
      Record& total = side.totals[id];
      total.offset = is_eligible(left, right, total.count) ? positions_.size() : kDiscarded;
      if (total.offset == kDiscarded) continue;
      pairs_.prefetch_pair(left, right);
      positions_.resize(positions_.size() + std::exchange(total.size, 0));
    }
    for (auto [id, position] : side.places) {
      Record& total = side.totals[id];
      if (total.offset != kDiscarded) positions_[total.offset + total.size++] = position;
    }
    for (u32 id : side.ids) {
      if (side.totals[id].offset == kDiscarded) continue;
      auto [left, right] = pair_with(id);
      pairs_.at(left, right) = side.totals[id];
      queue_.push({left, right, side.totals[id].count});
    }
  }

  std::vector<u64> lengths_;
  u64 max_length_, min_count_;
  u64 tokens_ = 0;
  Buffer<u32> cells_, positions_;
  std::vector<Run> runs_;
  std::vector<u32> run_index_;  // the run at every 256th position
  PairMap<Record> pairs_;
  std::priority_queue<Pair, std::vector<Pair>, RanksLower> queue_;  // counts may be stale, but never too low
  Neighbours before_, after_;
};

}  // namespace tokcli
