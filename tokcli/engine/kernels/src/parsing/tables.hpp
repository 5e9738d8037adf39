// The rows of a CSV or TSV file. `rows_end` equals engine.kernels.records.rows_end, and `cell_texts` is a short cut
// through corpus/readers/tables.py.
#pragma once

#include <vector>

#include "base/utf8.hpp"

namespace tokcli {

// Returns the place after the quote that closes the cell that starts at `at`, or npos.
inline size_t after_quoted_cell(std::string_view data, size_t at) {
  do {
    at = data.find('"', at + 1);
    if (at == data.npos) return at;
    ++at;
  } while (at < data.size() && data[at] == '"');
  return at;
}

inline size_t rows_end(std::string_view data, char delimiter, bool skips_spaces) {
  size_t end = 0;  // of the last row that is known to be whole
  size_t at = 0;   // what follows this is outside quotes
  for (;;) {
    const size_t quote = data.find('"', at);
    const size_t line_end = data.substr(at, quote - at).rfind('\n');
    if (line_end != data.npos) end = at + line_end + 1;
    if (quote == data.npos) return end;
    size_t start = quote;
    while (skips_spaces && start > 0 && data[start - 1] == ' ') --start;
    if (start > 0 && data[start - 1] != delimiter && data[start - 1] != '\n') {
      at = quote + 1;  // a quote inside a cell is text
      continue;
    }
    at = after_quoted_cell(data, quote);
    if (at < data.size() && data[at] != delimiter) at = data.find('\n', at);
    if (at == data.npos) return end;
  }
}

// Appends a cell's text. A quoted cell loses its outer quotes, and one of each pair inside.
inline void append_cell(std::string_view cell, Buffer<u8>& texts) {
  if (cell.starts_with('"')) {
    cell = cell.substr(1, cell.size() - 2);
    for (size_t quote = cell.find('"'); quote != cell.npos; quote = cell.find('"')) {
      texts.append(bytes_of(cell), quote + 1);
      cell.remove_prefix(quote + 2);
    }
  }
  texts.append(bytes_of(cell), cell.size());
}

inline bool cell_texts(std::string_view data, char delimiter, const std::vector<u32>& columns, size_t width, u64 line,
                       Buffer<u8>& texts, Buffer<u32>& ends, Buffer<u64>& lines) {
  require(width > 0 && std::ranges::all_of(columns, [&](u32 column) { return column < width; }), "no such column");
  std::vector<std::string_view> cells(width);
  texts.room(data.size());
  for (size_t at = 0; at < data.size(); ++line) {
    const size_t row_start = at;
    const u64 row_line = line;
    size_t line_end = std::min(data.find('\n', at), data.size());
    size_t row_end = at;
    for (size_t column = 0; column < width; ++column) {
      const size_t start = at;
      const bool is_quoted = at < data.size() && data[at] == '"';
      if (is_quoted) at = after_quoted_cell(data, at);
      if (at == data.npos) return false;
      while (line_end < at) {
        line_end = std::min(data.find('\n', line_end + 1), data.size());
        ++line;
      }
      row_end = line_end - (line_end < data.size() && line_end > at && data[line_end - 1] == '\r');
      if (!is_quoted) at = std::min(data.substr(0, row_end).find(delimiter, at), row_end);
      cells[column] = data.substr(start, at - start);
      const bool is_last = column + 1 == width;
      if (is_last ? at != row_end : (at == row_end || data[at] != delimiter)) return false;
      ++at;
    }
    if (row_end - row_start < width) return false;  // the row has nothing but delimiters
    for (u32 column : columns) {
      append_cell(cells[column], texts);
      ends.push_back(static_cast<u32>(texts.size()));
      lines.push_back(row_line);
    }
    at = line_end + 1;
  }
  return true;
}

}  // namespace tokcli
