// The rows of a table as JSON. Equal to engine.kernels.rows.json_rows.
#pragma once

#include <charconv>
#include <cstring>
#include <vector>

#include "base/buffer.hpp"

namespace tokcli {

// One column, with the text that comes before its items in each row.
struct JsonColumn {
  enum Kind : u32 { kIntegers, kOptional, kSpans, kStrings, kJson };  // as engine.kernels.rows.Kind

  std::string_view opening;
  u32 kind;
  std::string_view data;
  std::span<const u32> ends;

  size_t item_size() const { return kind == kSpans ? 8 : kind < kSpans ? 4 : 1; }
};

inline u8* write_text(std::string_view text, u8* out) { return std::ranges::copy(text, out).out; }

inline u8* write_numbers(std::string_view cell, u32 kind, u8* out) {
  for (size_t at = 0; at < cell.size(); at += 4) {
    int32_t number;
    std::memcpy(&number, cell.data() + at, 4);
    if (at) *out++ = ',';
    if (kind == JsonColumn::kSpans && at % 8 == 0) *out++ = '[';
    char* const digits = reinterpret_cast<char*>(out);
    out = kind == JsonColumn::kOptional && number < 0
              ? write_text("null", out)
              : reinterpret_cast<u8*>(std::to_chars(digits, digits + 11, number).ptr);
    if (kind == JsonColumn::kSpans && at % 8) *out++ = ']';
  }
  return out;
}

// Each string ends in 0xFF, which UTF-8 never has.
inline u8* write_strings(std::string_view cell, u8* out) {
  for (size_t at = 0; at < cell.size(); ++at) {
    const u8 byte = static_cast<u8>(cell[at]);
    if (!at || cell[at - 1] == '\xff') out = write_text(at ? ",\"" : "\"", out);
    if (byte == 0xFF) {
      *out++ = '"';
    } else if (byte >= 0x20 && byte != '"' && byte != '\\') {
      *out++ = byte;
    } else if (const size_t found = std::string_view("\"\\\b\t\n\f\r").find(cell[at]);
               found != std::string_view::npos) {
      *out++ = '\\';
      *out++ = static_cast<u8>("\"\\btnfr"[found]);
    } else {
      out = write_text(byte < 0x10 ? "\\u000" : "\\u001", out);
      *out++ = static_cast<u8>("0123456789abcdef"[byte & 15]);
    }
  }
  return out;
}

inline void json_rows(const std::vector<JsonColumn>& columns, std::string_view closing, Buffer<u8>& out) {
  constexpr size_t kMostForEachByte = 8;
  for (size_t row = 0; !columns.empty() && row < columns[0].ends.size(); ++row) {
    for (const JsonColumn& column : columns) {
      require(row < column.ends.size() && column.kind <= JsonColumn::kJson, "columns that do not fit together");
      const size_t begin = (row ? column.ends[row - 1] : 0) * column.item_size();
      const size_t end = column.ends[row] * column.item_size();
      require(begin <= end && end <= column.data.size(), "rows out of order");
      const std::string_view cell = column.data.substr(begin, end - begin);
      u8* at = write_text(column.opening, out.room(column.opening.size() + kMostForEachByte * cell.size()));
      out.set_end(column.kind == JsonColumn::kJson      ? write_text(cell, at)
                  : column.kind == JsonColumn::kStrings ? write_strings(cell, at)
                                                        : write_numbers(cell, column.kind, at));
    }
    out.set_end(write_text(closing, out.room(closing.size())));
  }
}

}  // namespace tokcli
