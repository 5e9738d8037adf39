// Rows of ids to and from text and binary. Unless it names another, each function equals its namesake in
// engine/kernels/rows.py.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "stages/block.hpp"

namespace tokcli {

// Rows of ids end to end, with the count of ids at which each ends.
struct Rows {
  std::span<const u32> ids, ends;

  template <class Visit>
  void for_each(Visit visit) const {
    u32 begin = 0;
    for (u32 end : ends) {
      require(begin <= end && end <= ids.size(), "rows out of order");
      visit(ids.subspan(begin, end - begin));
      begin = end;
    }
  }
};

// Rows that are being written.
struct NewRows {
  Buffer<u32> ids, ends;

  void end_row() {
    if (ids.size() >= kNone) throw std::overflow_error("too many ids in a block");
    ends.push_back(static_cast<u32>(ids.size()));
  }
};

inline void drop_ids(Rows rows, const std::vector<u32>& sorted_ids, NewRows& out) {
  rows.for_each([&](std::span<const u32> row) {
    for (u32 id : row) {
      if (!std::ranges::binary_search(sorted_ids, id)) out.ids.push_back(id);
    }
    out.end_row();
  });
}

// Equal to rows.packing.pack_documents. `out` has room for five arrays of `size`, a multiple of `length`.
inline void pack_documents(std::span<const u32> ids, std::span<const u8> is_first, size_t length, u32 pad_id,
                           size_t size, int64_t* out) {
  constexpr int64_t kIgnored = -100;
  int64_t *inputs = out, *mask = inputs + size, *labels = mask + size, *positions = labels + size;
  int64_t* documents = positions + size;
  for (size_t row = 0; row < ids.size(); row += length) {
    int64_t position = 0, document = 1;
    for (size_t at = row; at < std::min(row + length, ids.size()); ++at) {
      if (is_first[at] && at > row) {
        position = 0;
        ++document;
      }
      inputs[at] = ids[at];
      mask[at] = 1;
      labels[at] = is_first[at] ? kIgnored : ids[at];
      positions[at] = position++;
      documents[at] = document;
    }
  }
  for (size_t at = ids.size(); at < size; ++at) {
    inputs[at] = pad_id;
    labels[at] = kIgnored;
    mask[at] = positions[at] = documents[at] = 0;
  }
}

// False where the text is not lines of ids, each ended by LF.
inline bool parse_ids(std::string_view text, NewRows& out) {
  if (!text.ends_with('\n')) return text.empty();
  u32* ids = out.ids.room(text.size() / 2);
  const u32* row = ids;
  for (const u8 *at = bytes_of(text), *end = at + text.size(); at < end; ++at) {
    const u8* start = at;
    u64 value = 0;
    for (u32 digit; (digit = *at - '0') < 10; ++at) value = value * 10 + digit;
    if (at - start > 10 || value > kNone) return false;
    *ids = static_cast<u32>(value);
    ids += at > start;
    if (*at == ' ') continue;
    if (*at == '\n') {
      out.ids.set_end(row = ids);
      out.end_row();
    } else if (*at == '[' ? ids > row : *at != ',' && *at != ']' && *at != '\t' && *at != '\r') {
      return false;
    }
  }
  return true;
}

// A row has an id that the vocabulary lacks. Python words the error.
struct UnknownId : std::runtime_error {
  UnknownId() : std::runtime_error("an id with no text") {}
};

// Equal to engine.kernels.id_formatter.IdFormatter.
class IdFormatter {
 public:
  // Tables for ids in the middle of a row, and for the first, the last and the only one.
  static constexpr size_t kFirst = 1, kLast = 2;

  explicit IdFormatter(std::string separator) : separator_(std::move(separator)) {}

  // Tables come in the order above. Either there is one, or two (the last id is not special), or four.
  void add_table(const std::vector<std::optional<std::string_view>>& texts) {
    require(tables_.size() < 4 && (tables_.empty() || tables_[0].size() == texts.size()), "a table out of turn");
    auto& table = tables_.emplace_back(texts.size());
    std::string spelled;
    for (size_t id = 0; id < texts.size(); ++id) {
      if (texts[id]) table[id] = entry_for(spelled.assign(*texts[id]).append(separator_));
    }
  }

  void spell(Rows rows, std::string_view opening, std::string_view closing, bool has_first, bool has_last,
             Buffer<u8>& out) const {
    require(!tables_.empty(), "a table is missing");
    const std::span<const Entry> entries = tables_[0];
    const u32* fetched = rows.ids.data();
    auto append = [&](std::string_view few) {
      for (const char byte : few) out.push_back(static_cast<u8>(byte));
    };
    rows.for_each([&](std::span<const u32> row) {
      // The end of a short row is mispredicted, so the processor would not send for the next one's entries by itself.
      const u32* const next = row.data() + row.size();
      const u32* const stop = next + std::min<size_t>(kAhead, rows.ids.data() + rows.ids.size() - next);
      for (fetched = std::max(fetched, next); fetched < stop; ++fetched) {
        prefetch(entries.data() + std::min<size_t>(*fetched, entries.size()));
      }
      append(opening);
      write_row(row, has_first, has_last, out);
      append(closing);
    });
  }

  // Each row's text goes through the stages before it is closed.
  void spell_through(const Stages& stages, Rows rows, std::string_view closing, bool has_first, bool has_last,
                     Buffer<u8>& out) const {
    Block block;
    rows.for_each([&](std::span<const u32> row) {
      block.add_document([&](Buffer<u8>& text) { write_row(row, has_first, has_last, text); });
    });
    run(stages, block);
    for (const Piece piece : block.pieces) {
      const std::string_view text = piece.is_text() ? block.view(piece) : closing;
      out.append(bytes_of(text), text.size());
    }
  }

  void write_row(std::span<const u32> row, bool has_first, bool has_last, Buffer<u8>& out) const {
    require(std::has_single_bit(tables_.size()), "a table is missing");
    if (row.empty()) return;
    const size_t places = ((has_first ? kFirst : 0) | (has_last ? kLast : 0)) & (tables_.size() - 1);
    if (row.size() == 1 || !places) {
      write(tables_[places], row, out);
    } else {
      write(tables_[places & kFirst], row.first(1), out);
      write(tables_[0], row.subspan(1, row.size() - 2), out);
      write(tables_[places & kLast], row.last(1), out);
    }
    out.set_end(out.end() - separator_.size());
  }

 private:
  static constexpr u8 kMaxInline = 15, kLong = 0xFE, kUnknown = 0xFF;

  static constexpr size_t kAhead = 48;

  struct Entry {
    std::array<u8, kMaxInline> bytes{};  // or the index in `long_texts_`
    u8 size = kUnknown;
  };

  Entry entry_for(const std::string& text) {
    Entry entry;
    entry.size = text.size() > kMaxInline ? kLong : static_cast<u8>(text.size());
    if (entry.size == kLong) {
      u64 index = long_texts_.size();
      std::memcpy(entry.bytes.data(), &index, sizeof index);
      long_texts_.push_back(text);
    } else {
      std::ranges::copy(text, entry.bytes.begin());
    }
    return entry;
  }

  void write(const std::vector<Entry>& table, std::span<const u32> ids, Buffer<u8>& text) const {
    constexpr size_t kBatch = 1024;
    const std::span<const Entry> entries = table;
    for (size_t first = 0; first < ids.size(); first += kBatch) {
      u8* out = text.room(kBatch * kMaxInline);
      for (u32 id : ids.subspan(first, std::min(kBatch, ids.size() - first))) {
        const u8 size = id < entries.size() ? entries[id].size : kUnknown;
        if (size <= kMaxInline) [[likely]] {
          std::memcpy(out, &entries[id], sizeof(Entry));
          out += size;
          continue;
        }
        if (size == kUnknown) throw UnknownId();
        const std::string& whole = long_texts_[load64(entries[id].bytes.data())];
        text.set_end(out);
        text.append(bytes_of(whole), whole.size());
        out = text.room(kBatch * kMaxInline);
      }
      text.set_end(out);
    }
  }

  std::string separator_;
  std::vector<std::vector<Entry>> tables_;
  std::vector<std::string> long_texts_;
};

}  // namespace tokcli
