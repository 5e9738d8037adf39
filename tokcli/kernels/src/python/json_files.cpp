// The Python face of the kernels that read JSON. kernels/_native.pyi gives the types.
#include <future>

#include "parsing/model_tables.hpp"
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
}

}  // namespace tokcli
