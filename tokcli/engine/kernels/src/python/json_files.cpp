// The Python face of the kernels that read JSON and tables. engine/kernels/_native.pyi gives the types.
#include <future>

#include "parsing/model_tables.hpp"
#include "parsing/tables.hpp"
#include "python/python_values.hpp"

namespace tokcli {
namespace {

nb::object lift_tables(const nb::bytes& file) {
  ModelTables tables;
  if (file.size() >= kMaxText || !tables.read(view_of(file))) return nb::none();
  auto is_sound = std::async([&] { return tables.resolve_merges(); });  // on another thread, if one can be had
  nb::dict vocab;
  nb::list entries, decimals, scores;
  // Once a dict has had a key of another type, it keeps hashes beside keys, and fills in half the time.
  vocab[nb::none()] = 0;
  nb::del(vocab[nb::none()]);
  auto text = [](std::string_view view) { return nb::str(view.data(), view.size()); };
  for (size_t index = 0; index < tables.size(); ++index) {
    const nb::str token = text(tables.token(index));
    vocab[token] = tables.decimals.empty() ? tables.ids[index] : index;
    if (tables.decimals.empty()) continue;
    entries.append(token);
    decimals.append(text(tables.decimals[index]));
    scores.append(plain_score(tables.decimals[index]));
  }
  if (!is_sound.get()) return nb::none();
  return nb::make_tuple(nb::bytes(tables.rest.data(), tables.rest.size()), vocab, to_bytes(tables.merge_ids), entries,
                        decimals, scores);
}

// Returns the texts, their ends and their lines that `read` finds in UTF-8 data, or None if it declines.
template <class Read>
nb::object records_in(std::string_view data, Read read) {
  Buffer<u8> texts;
  Buffer<u32> ends;
  Buffer<u64> lines;
  auto checked = [&] { return is_utf8(bytes_of(data), bytes_of(data) + data.size()) && read(texts, ends, lines); };
  if (data.size() >= kMaxText || !unlocked_if_large(data.size(), checked)) return nb::none();
  return nb::make_tuple(to_bytes(texts), to_bytes(ends), to_bytes(lines));
}

}  // namespace

void bind_json(nb::module_& m) {
  m.def("lift_tables", &lift_tables);
  m.def("field_texts", [](const nb::bytes& data, const nb::bytes& field) -> nb::object {
    const std::string_view lines = view_of(data), name = view_of(field);
    Buffer<u8> texts;
    Buffer<u32> ends;
    auto read = [&] {
      return is_utf8(bytes_of(lines), bytes_of(lines) + lines.size()) && field_texts(lines, name, texts, ends);
    };
    if (lines.size() >= kNone || !unlocked_if_large(lines.size(), read)) return nb::none();
    return nb::make_tuple(to_bytes(texts), to_bytes(ends));
  });
  m.def("records_end", [](const nb::bytes& data, bool in_array) {
    const std::string_view text = view_of(data);
    return unlocked_if_large(text.size(), [&] { return records_end(text, in_array); });
  });
  m.def("value_texts", [](const nb::bytes& data, const nb::bytes& field, bool in_array, bool ends_in_array, u64 line) {
    const std::string_view text = view_of(data), name = view_of(field);
    return records_in(text,
                      [&](auto&... out) { return value_texts(text, name, in_array, ends_in_array, line, out...); });
  });
  m.def("rows_end", [](const nb::bytes& data, u8 delimiter, bool skips_spaces) {
    const std::string_view text = view_of(data);
    return unlocked_if_large(text.size(), [&] { return rows_end(text, delimiter, skips_spaces); });
  });
  m.def("cell_texts", [](const nb::bytes& data, u8 delimiter, const std::vector<u32>& columns, size_t width, u64 line) {
    const std::string_view text = view_of(data);
    return records_in(text, [&](auto&... out) { return cell_texts(text, delimiter, columns, width, line, out...); });
  });
}

}  // namespace tokcli
