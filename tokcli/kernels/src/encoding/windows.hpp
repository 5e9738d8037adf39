// Texts and pairs cut, laid out in their template and padded. Equal to kernels.windows.PythonWindows.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/bits.hpp"
#include "base/buffer.hpp"

namespace tokcli {

// As pipeline.truncation.Truncation.
struct Truncation {
  enum Strategy : u32 { kLongestFirst, kOnlyFirst, kOnlySecond };

  u64 max_length, stride;
  u32 strategy;
  bool cuts_left;
};

// The truncation cannot be done. Its Python definition words the error.
struct Uncuttable : std::runtime_error {
  Uncuttable() : std::runtime_error("the texts cannot be cut so") {}
};

// As kernels.windows.Part.
struct Part {
  static constexpr u32 kInserted = 2;

  u32 text;   // 0 or 1, or kInserted
  u32 value;  // kNone stands for None, and kOwn for each token's own value
};

// Plans the rows of a batch, and then gathers each column's values into them.
class Windows {
 public:
  static constexpr u32 kOwn = kNone - 1;
  // There is a pattern for single texts, and one for pairs.
  using Patterns = std::array<std::span<const Part>, 2>;

  // `sizes` gives the number of texts in each example, and is empty if that is always one.
  Windows(std::span<const u32> ends, std::span<const u8> sizes, Patterns patterns,
          const std::optional<Truncation>& truncation, bool keeps_overflow)
      : tokens_(ends.empty() ? 0 : ends.back()) {
    for (size_t is_pair : {0, 1}) {
      for (const Part part : patterns[is_pair]) ++uses_[is_pair].at(part.text);
    }
    const auto leader = std::ranges::find_if(patterns[1], [](Part part) { return part.text != Part::kInserted; });
    is_pair_swapped_ = leader != patterns[1].end() && leader->text == 1;
    u32 begin = 0;
    for (size_t text = 0; text < ends.size();) {
      const size_t example = first_rows_.size();
      const u32 size = sizes.empty() ? 1 : example < sizes.size() ? sizes[example] : 0;
      require((size == 1 || size == 2) && text + size <= ends.size(), "an example of neither one text nor two");
      Row whole{{}, size == 2};
      for (u32 at = 0; at < size; ++at) {
        require(begin <= ends[text], "rows out of order");
        whole.texts[at] = {begin, ends[text] - begin};
        begin = ends[text++];
      }
      first_rows_.push_back(static_cast<u32>(rows_.size()));
      if (truncation) {
        cut(whole, *truncation, keeps_overflow);
      } else {
        rows_.push_back(whole);
      }
      longest_ = std::max(longest_, length_of(rows_[first_rows_[example]]));
    }
  }

  // This is the length of the longest example, before padding and without what overflows.
  u64 longest() const { return longest_; }
  std::span<const u32> first_rows() const { return first_rows_; }

  void pad(u64 length, bool on_left) {
    padded_length_ = length;
    pads_left_ = on_left;
  }

  void row_ends(Buffer<u32>& ends) const {
    u64 total = 0;
    for (const Row& row : rows_) {
      total += std::max(length_of(row), padded_length_);
      if (total >= kNone) throw std::overflow_error("too many ids in a batch");
      ends.push_back(static_cast<u32>(total));
    }
  }

  // This is the length of every row, if they all have one.
  std::optional<u64> common_length() const {
    auto padded = [&](const Row& row) { return std::max(length_of(row), padded_length_); };
    if (rows_.empty()) return std::nullopt;
    const bool is_even = std::ranges::all_of(rows_, [&](const Row& row) { return padded(row) == padded(rows_[0]); });
    return is_even ? std::optional(padded(rows_[0])) : std::nullopt;
  }

  u64 total() const {
    u64 total = 0;
    for (const Row& row : rows_) total += std::max(length_of(row), padded_length_);
    return total;
  }

  // The arguments are those of kernels.windows.Column. `out` has room for `total() * width`.
  void gather(Patterns patterns, std::span<const u32> values, std::span<const u32> first_values, size_t width, u32 pad,
              int64_t* out) const {
    check(patterns, values.size() >= tokens_ * width && (first_values.empty() || first_values.size() == values.size()));
    write(patterns, values, first_values, width, pad, out);
  }

 private:
  TOKCLI_WITH_AVX2 void write(Patterns patterns, std::span<const u32> values, std::span<const u32> first_values,
                              size_t width, u32 pad, int64_t* out) const {
    auto repeat = [&](u32 value, u64 count) {
      out = std::fill_n(out, count * width, value == kNone ? -1 : int64_t{value});
    };
    for (const Row& row : rows_) {
      const u64 padding = padded_length_ - std::min(length_of(row), padded_length_);
      if (pads_left_) repeat(pad, padding);
      for (const Part part : patterns[row.is_pair]) {
        const Run run = part.text == Part::kInserted ? Run{0, 1} : row.texts[part.text];
        if (part.value != kOwn) {
          repeat(part.value, run.length);
        } else if (run.length) {
          std::copy_n(&values[run.begin * width], run.length * width, out);
          if (!first_values.empty()) std::copy_n(&first_values[run.begin * width], width, out);
          out += run.length * width;
        }
      }
      if (!pads_left_) repeat(pad, padding);
    }
  }

  struct Run {
    u32 begin = 0, length = 0;
  };
  struct Row {
    std::array<Run, 2> texts;
    bool is_pair;
  };

  u64 length_of(const Row& row) const {
    const auto& uses = uses_[row.is_pair];
    return uses[0] * row.texts[0].length + uses[1] * row.texts[1].length + uses[Part::kInserted];
  }

  void check(Patterns patterns, bool has_values) const {
    for (size_t is_pair : {0, 1}) {
      std::array<u64, 3> uses{};
      for (const Part part : patterns[is_pair]) {
        require(part.value != kOwn || (has_values && part.text != Part::kInserted), "a value for each token");
        ++uses.at(part.text);
      }
      require(uses == uses_[is_pair], "a pattern of another shape");
    }
  }

  std::array<u64, 2> kept_lengths(const Row& whole, const Truncation& truncation) const {
    const u64 inserted = uses_[whole.is_pair][Part::kInserted];
    if (truncation.max_length < std::max<u64>(inserted, 1)) throw Uncuttable();
    const u64 room = truncation.max_length - inserted;
    std::array<u64, 2> lengths{whole.texts[0].length, whole.texts[1].length};
    if (lengths[0] + lengths[1] <= room) return lengths;
    if (room == 0) return {};
    if (truncation.strategy == Truncation::kLongestFirst && whole.is_pair) {
      const u64 shorter = std::min({lengths[0], lengths[1], room / 2});
      return lengths[0] <= lengths[1] ? std::array{shorter, room - shorter} : std::array{room - shorter, shorter};
    }
    const u64 excess = lengths[0] + lengths[1] - room;
    u64& chosen = lengths[truncation.strategy == Truncation::kOnlySecond];
    if (chosen <= excess) throw Uncuttable();
    chosen -= excess;
    return lengths;
  }

  // The first window is what is kept. Those that overflow follow, and each repeats `stride` tokens.
  static void find_windows(Run text, u64 length, const Truncation& truncation, bool keeps_overflow,
                           std::vector<Run>& windows) {
    windows.clear();
    if (length >= text.length) return windows.push_back(text);
    if (length == 0) {
      windows.push_back({text.begin, 0});
      if (keeps_overflow) windows.push_back(text);
      return;
    }
    if (truncation.stride >= length) throw Uncuttable();
    for (u64 start = 0; start + truncation.stride < text.length; start += length - truncation.stride) {
      const u32 size = static_cast<u32>(std::min(length, text.length - start));
      windows.push_back(
          {static_cast<u32>(text.begin + (truncation.cuts_left ? text.length - start - size : start)), size});
      if (!keeps_overflow) return;
    }
  }

  void cut(const Row& whole, const Truncation& truncation, bool keeps_overflow) {
    const auto lengths = kept_lengths(whole, truncation);
    for (size_t at : {0, 1}) find_windows(whole.texts[at], lengths[at], truncation, keeps_overflow, windows_[at]);
    // The order is HF's, in which the text that the template has first leads.
    const bool is_swapped = whole.is_pair && is_pair_swapped_;
    const auto &first = windows_[is_swapped], &second = windows_[!is_swapped];
    auto add = [&](Run left, Run right) {
      rows_.push_back({is_swapped ? std::array{right, left} : std::array{left, right}, whole.is_pair});
    };
    add(first[0], second[0]);
    for (size_t left = 1; left < first.size(); ++left) {
      for (const Run right : second) add(first[left], right);
    }
    for (size_t right = 1; right < second.size(); ++right) add(first[0], second[right]);
  }

  std::vector<Row> rows_;
  std::vector<u32> first_rows_;               // of each example
  std::array<std::array<u64, 3>, 2> uses_{};  // how often a pattern has each text, and an inserted token
  std::array<std::vector<Run>, 2> windows_;
  u64 tokens_, longest_ = 0, padded_length_ = 0;
  bool is_pair_swapped_, pads_left_ = false;
};

}  // namespace tokcli
