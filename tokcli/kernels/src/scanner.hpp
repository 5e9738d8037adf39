// Runs the tables of kernels/scan_tables.py. The parts that it finds equal pipeline.steps.Cut._parts.
#pragma once

#include <array>

#include "utf8.hpp"

namespace tokcli {

constexpr u32 kGapFlag = 0x80000000;  // set in the end of a part that no match covers

struct ScanSpace {
  Buffer<u32> ends;
  std::vector<u16> trail;
};

class Scanner {
 public:
  Scanner(const std::vector<u32>& class_starts, const std::vector<u8>& classes, std::vector<u16> moves,
          const std::vector<u32>& fused)
      : class_of_(kCodePoints), moves_(std::move(moves)) {
    require(!classes.empty() && classes.size() == class_starts.size(), "one class for each range");
    require(std::ranges::is_sorted(class_starts) && class_starts.back() < kCodePoints, "ranges out of order");
    for (size_t i = 0; i < classes.size(); ++i) {
      u32 end = i + 1 < classes.size() ? class_starts[i + 1] : kCodePoints;
      std::fill(class_of_.begin() + class_starts[i], class_of_.begin() + end, classes[i]);
    }
    columns_ = std::ranges::max(classes) + 2;
    states_ = fused.size() / columns_;
    require(states_ > kGap && moves_.size() / columns_ > kStart, "too few states");
    for (u16 move : moves_) require(move / 2u < moves_.size() / columns_, "a move to no state");
    for (u32 entry : fused) {
      require((entry & 0xFFFF) < states_, "a move to no state");
      fused_.push_back({static_cast<u16>(entry), static_cast<u8>(entry >> 16 & 1), static_cast<u8>(entry >> 17 & 1)});
    }
    for (u32 byte = 0; byte < 128; ++byte) ascii_columns_[byte] = column(class_of_[byte]);
  }

  // Leaves in `space.ends` where each part of text[begin, end) ends. A gap may come in several parts.
  void scan(const u8* text, u32 begin, u32 end, ScanSpace& space) const {
    space.ends.clear();
    u32* const first = space.ends.room(end - begin);
    u32* out = first;
    for (u32 at = begin; at < end;) {
      out = scan_until_stuck(text, at, end, out);
      at = out == first ? begin : out[-1] & ~kGapFlag;
      if (at < end) out = backtrack(text, at, end, out, space.trail);
      at = out[-1] & ~kGapFlag;
    }
    space.ends.set_end(out);
  }

 private:
  static constexpr u32 kStuck = 0, kStart = 1, kGap = 2;

  struct Step {
    u16 state;
    u8 ends_before_last;
    u8 ends_here;
  };

  const Step* column(u32 character_class) const { return fused_.data() + character_class * states_; }

  // Ends are always stored and only sometimes kept, so that word boundaries cost no branch.
  u32* scan_until_stuck(const u8* text, u32 at, u32 end, u32* out) const {
    size_t state = kStart;
    u32 last = at;
    auto take = [&](const Step* steps) {
      const Step& step = steps[state];
      *out = last;
      out += step.ends_before_last;
      *out = at | (state == kGap ? kGapFlag : 0);
      out += step.ends_here;
      state = step.state;
      last = at;
    };
    while (at < end) {
      if (text[at] < 0x80) {
        take(ascii_columns_[text[at]]);
        ++at;
      } else {
        Char next = decode(text + at, text + end);
        take(column(class_of_[next.point]));
        at += next.size;
      }
      if (state == kStuck) [[unlikely]]
        return out;
    }
    take(column(columns_ - 1));
    return out;
  }

  // Plain attempts, one after another, until they have caught up with the furthest of them. An attempt that
  // meets the trail of an earlier one must fail as that did, which keeps `\s+$` on a run of spaces linear.
  u32* backtrack(const u8* text, u32 start, u32 end, u32* out, std::vector<u16>& trail) const {
    const u32 origin = start;
    trail.clear();
    do {
      u32 matched = start;
      for (u32 at = start, state = kStart;;) {
        Char next = at < end ? decode(text + at, text + end) : Char{};
        u16 move = moves_[state * columns_ + (at < end ? class_of_[next.point] : columns_ - 1)];
        if (move & 1) matched = at;
        state = move >> 1;
        if (!state || at == end) break;
        at += next.size;
        if (trail.size() <= at - origin) trail.resize(at - origin + 1);
        if (std::exchange(trail[at - origin], static_cast<u16>(state)) == state) break;
      }
      *out = matched > start ? matched : (start + decode(text + start, text + end).size) | kGapFlag;
      start = *out++ & ~kGapFlag;
    } while (start + 1 < origin + trail.size());
    return out;
  }

  std::vector<u8> class_of_;
  std::vector<u16> moves_;   // by state, then class: twice the next state, plus one if a match ends here
  std::vector<Step> fused_;  // by class, then state
  std::array<const Step*, 128> ascii_columns_;
  size_t columns_;
  size_t states_;
};

}  // namespace tokcli
