// Texts and pairs cut, laid out in their template and padded. Equal to engine.kernels.windows.PythonWindows.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/bits.hpp"
#include "encoding/rows.hpp"

namespace tokcli {

// As engine.kernels.windows.Truncation.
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

// As engine.kernels.windows.Part.
struct Part {
  enum : u32 { kInserted = 2, kBos, kEos };

  u32 text;   // 0 or 1, or one of the above
  u32 value;  // kOwn stands for each token's own value

  bool is_text() const { return text < kInserted; }
};

// As engine.kernels.windows.Admission.
struct Admission {
  enum Overflow : u32 { kCut, kDrop, kSplit, kWindows };

  u32 overflow;
  u64 min_length;
  bool keeps_empty;
};

// As engine.kernels.windows.Misfits.
struct Misfits {
  u64 examples = 0, tokens = 0, excess = 0, first = 0;

  void add(u64 example, u64 length, u64 over) {
    if (!examples++) first = example;
    tokens += length;
    excess += over;
  }
};

// Plans the rows of a batch, and then gathers each column's values into them.
class Windows {
 public:
  static constexpr u32 kOwn = kNone - 1;
  // There is a pattern for single texts, and one for pairs.
  using Patterns = std::array<std::span<const Part>, 2>;

  // `sizes` gives the number of texts in each example, and is empty if that is always one.
  Windows(Rows texts, std::span<const u8> sizes, Patterns patterns, const std::optional<Truncation>& truncation,
          Admission admission)
      : tokens_(texts.ends.empty() ? 0 : texts.ends.back()) {
    require(tokens_ <= texts.ids.size(), "rows out of order");
    shapes_ = {Shape(patterns[0]), Shape(patterns[1])};
    rows_.reserve(texts.ends.size());
    first_rows_.reserve(texts.ends.size());
    u32 begin = 0;
    for (size_t text = 0; text < texts.ends.size();) {
      const size_t example = first_rows_.size();
      const u32 size = sizes.empty() ? 1 : example < sizes.size() ? sizes[example] : 0;
      require((size == 1 || size == 2) && text + size <= texts.ends.size(), "an example of neither one text nor two");
      Row whole{.is_pair = size == 2};
      for (u32 at = 0; at < size; ++at) {
        require(begin <= texts.ends[text] && texts.ends[text] <= tokens_, "rows out of order");
        whole.texts[at] = {begin, texts.ends[text] - begin};
        begin = texts.ends[text++];
      }
      whole.is_bare = admission.keeps_empty && !whole.own_length();
      take_markers(whole, texts.ids);
      first_rows_.push_back(static_cast<u32>(rows_.size()));
      if (whole.own_length() < admission.min_length) {
        too_short.add(example, whole.own_length(), 0);
      } else if (truncation) {
        cut(whole, example, *truncation, admission.overflow);
      } else {
        rows_.push_back(whole);
      }
      if (rows_.size() > first_rows_[example]) longest_ = std::max(longest_, length_of(rows_[first_rows_[example]]));
    }
  }

  // This is the length of the longest example, before padding and without what overflows.
  u64 longest() const { return longest_; }
  std::span<const u32> first_rows() const { return first_rows_; }
  size_t size() const { return rows_.size(); }

  void pad(u64 length, bool on_left) {
    padded_length_ = length;
    pads_left_ = on_left;
  }

  void row_ends(u32* ends) const {
    u64 total = 0;
    for (const Row& row : rows_) *ends++ = static_cast<u32>(total += padded_length_of(row));
    if (total >= kNone) throw std::overflow_error("too many ids in a batch");
  }

  // This is the length of every row, if they all have one.
  std::optional<u64> common_length() const {
    if (rows_.empty()) return std::nullopt;
    const u64 length = padded_length_of(rows_[0]);
    const bool is_even = std::ranges::all_of(rows_, [&](const Row& row) { return padded_length_of(row) == length; });
    return is_even ? std::optional(length) : std::nullopt;
  }

  u64 total() const {
    u64 total = 0;
    for (const Row& row : rows_) total += padded_length_of(row);
    return total;
  }

  // As engine.kernels.windows.Values.
  struct Values {
    Patterns patterns;
    std::span<const int32_t> own, first;
    size_t width;
    u32 pad;
  };

  // This has to come before `gather`, whose `out` has room for `total() * width`.
  void check(const Values& values) const {
    require(values.width == 1 || values.width == 2, "one value for each token, or two");
    const bool has_values = values.own.size() >= tokens_ * values.width &&
                            (values.first.empty() || values.first.size() == values.own.size());
    for (size_t is_pair : {0, 1}) {
      require(std::ranges::equal(values.patterns[is_pair], shapes_[is_pair].parts, {}, &Part::text, &Part::text),
              "a pattern of another shape");
      for (const Part part : values.patterns[is_pair]) {
        require(part.value != kOwn || (has_values && part.is_text()), "a value for each token");
      }
    }
  }

  TOKCLI_WITH_AVX2 void gather(const Values& values, int64_t* out) const { write(values, out); }
  void gather(const Values& values, int32_t* out) const { write(values, out); }

  Misfits too_short, too_long;

 private:
  struct Run {
    u32 begin = 0, length = 0;

    u32 end() const { return begin + length; }
  };

  struct Row {
    std::array<Run, 2> texts{};
    bool is_pair = false;
    bool has_own_bos = false, has_own_eos = false;  // They stand just before and after the text that is next to them.
    bool is_open = false, is_bare = false;          // It has no EOS, or none of the template at all.

    u64 own_length() const { return u64{texts[0].length} + texts[1].length; }
  };

  struct Shape {
    Shape() = default;
    explicit Shape(std::span<const Part> pattern) : parts(pattern.begin(), pattern.end()) {
      for (size_t at = 0; at < parts.size(); ++at) {
        const u32 text = parts[at].text;
        require(
            text <= Part::kInserted || (text == Part::kBos ? at == 0 : text == Part::kEos && at + 1 == parts.size()),
            "a BOS or an EOS that is out of place");
        ++uses[std::min<u32>(text, Part::kInserted)];
      }
      ends_in_eos = !parts.empty() && parts.back().text == Part::kEos;
      if (parts.size() > 1 && parts[0].text == Part::kBos && parts[1].is_text()) after_bos = parts[1].text;
      if (parts.size() > 1 && ends_in_eos && parts.end()[-2].is_text()) before_eos = parts.end()[-2].text;
    }

    std::vector<Part> parts;
    std::array<u64, 3> uses{};  // how often it has each text, and an inserted token
    u32 after_bos = kNone, before_eos = kNone;
    bool ends_in_eos = false;
  };

  void take_markers(Row& row, std::span<const u32> ids) const {
    const Shape& shape = shapes_[row.is_pair];
    if (shape.after_bos != kNone) {
      Run& text = row.texts[shape.after_bos];
      row.has_own_bos = text.length && ids[text.begin] == shape.parts.front().value;
      text = {text.begin + row.has_own_bos, text.length - row.has_own_bos};
    }
    if (shape.before_eos != kNone) {
      Run& text = row.texts[shape.before_eos];
      row.has_own_eos = text.length && ids[text.end() - 1] == shape.parts.back().value;
      text.length -= row.has_own_eos;
    }
  }

  template <class Number>
  TOKCLI_INLINE void write(const Values& values, Number* out) const {
    const size_t width = values.width;
    // One long loop pads all rows, since the end of each short one would be mispredicted.
    if (padded_length_) std::fill_n(out, total() * width, static_cast<int32_t>(values.pad));
    auto repeat = [&](u32 value, u64 count) {
      if (!padded_length_ || value != values.pad) std::fill_n(out, count * width, static_cast<int32_t>(value));
      out += count * width;
    };
    for (const Row& row : rows_) {
      const u64 padding = padded_length_ ? padded_length_of(row) - length_of(row) : 0;
      if (pads_left_) repeat(values.pad, padding);
      const std::span<const Part> parts = values.patterns[row.is_pair];
      for (size_t at = 0; at < (row.is_bare ? 0 : parts.size() - row.is_open); ++at) {
        Run run{0, 1};
        u32 value = parts[at].value;
        if (parts[at].is_text()) {
          run = row.texts[parts[at].text];
        } else if (parts[at].text == Part::kBos && row.has_own_bos) {
          run.begin = row.texts[parts[1].text].begin - 1;
          value = parts[1].value;
        } else if (parts[at].text == Part::kEos && row.has_own_eos) {
          run.begin = row.texts[parts[at - 1].text].end();
          value = parts[at - 1].value;
        }
        if (value != kOwn) {
          repeat(value, run.length);
        } else if (run.length) {
          std::copy_n(&values.own[run.begin * width], run.length * width, out);
          const bool is_first = !values.first.empty() && parts[at].text != Part::kEos && !(at == 1 && row.has_own_bos);
          if (is_first) std::copy_n(&values.first[run.begin * width], width, out);
          out += run.length * width;
        }
      }
      if (!pads_left_) repeat(values.pad, padding);
    }
  }

  u64 length_of(const Row& row) const {
    const auto& uses = shapes_[row.is_pair].uses;
    const u64 inserted = row.is_bare ? 0 : uses[Part::kInserted] - row.is_open;
    return uses[0] * row.texts[0].length + uses[1] * row.texts[1].length + inserted;
  }

  u64 padded_length_of(const Row& row) const { return std::max(length_of(row), padded_length_); }

  std::array<u64, 2> kept_lengths(const Row& whole, const Truncation& truncation) const {
    const u64 inserted = shapes_[whole.is_pair].uses[Part::kInserted];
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

  void cut(const Row& whole, u64 example, const Truncation& truncation, u32 overflow) {
    const auto lengths = kept_lengths(whole, truncation);
    const u64 excess = whole.own_length() - lengths[0] - lengths[1];
    if (!excess) return rows_.push_back(whole);
    too_long.add(example, whole.own_length(), excess);
    if (overflow == Admission::kDrop) return;
    const bool keeps_overflow = overflow != Admission::kCut;
    for (size_t at : {0, 1}) find_windows(whole.texts[at], lengths[at], truncation, keeps_overflow, windows_[at]);
    // The order is HF's, in which the text that the template has first leads.
    const Shape& shape = shapes_[whole.is_pair];
    const auto leader = std::ranges::find_if(shape.parts, &Part::is_text);
    const bool is_swapped = leader != shape.parts.end() && leader->text == 1;
    const auto &first = windows_[is_swapped], &second = windows_[!is_swapped];
    auto add = [&](Run left, Run right) {
      Row row{is_swapped ? std::array{right, left} : std::array{left, right}, whole.is_pair};
      const u32 head = shape.after_bos, tail = shape.before_eos;
      row.has_own_bos = whole.has_own_bos && row.texts[head].begin == whole.texts[head].begin;
      row.has_own_eos = whole.has_own_eos && row.texts[tail].end() == whole.texts[tail].end();
      row.is_open = overflow == Admission::kSplit && shape.ends_in_eos;
      rows_.push_back(row);
    };
    add(first[0], second[0]);
    for (size_t left = 1; left < first.size(); ++left) {
      for (const Run right : second) add(first[left], right);
    }
    for (size_t right = 1; right < second.size(); ++right) add(first[0], second[right]);
    rows_.back().is_open = false;
  }

  std::vector<Row> rows_;
  std::vector<u32> first_rows_;  // of each example
  std::array<Shape, 2> shapes_;
  std::array<std::vector<Run>, 2> windows_;
  u64 tokens_, longest_ = 0, padded_length_ = 0;
  bool pads_left_ = false;
};

}  // namespace tokcli
