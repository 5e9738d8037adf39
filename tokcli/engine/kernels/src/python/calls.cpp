// The Python face of the kernels behind the Tokenizer's calls: strings in, and offsets, windows, lists and text out.
#include "encoding/aligner.hpp"
#include "encoding/best_fit.hpp"
#include "encoding/json_rows.hpp"
#include "encoding/rows.hpp"
#include "encoding/windows.hpp"
#include "python/python_values.hpp"
#include "python/strings.hpp"

namespace tokcli {

template <>
inline constexpr auto kElementName<Part> = nb::detail::const_name("Part");

namespace {

using std::vector;

// Equal to engine.kernels.blocks.total_length.
std::optional<u64> total_length(const nb::list& texts) {
  u64 total = 0;
  for (nb::handle text : texts) {
    if (!PyUnicode_Check(text.ptr())) return std::nullopt;
    total += static_cast<u64>(PyUnicode_GET_LENGTH(text.ptr()));
  }
  return total;
}

// Equal to engine.kernels.blocks.join_texts.
nb::object join_texts(const nb::list& given) {
  const nb::tuple texts(given);  // Another thread may change the list once the lock is released.
  vector<Characters> strings;
  strings.reserve(texts.size());
  size_t characters = 0;
  for (nb::handle text : texts) {
    if (!PyUnicode_Check(text.ptr())) return nb::none();
    characters += strings.emplace_back(text.ptr()).length();
  }
  Buffer<u32> ends;
  u64 total = 0;
  const bool is_text = unlocked_if_large(characters / 16, [&] {
    for (const Characters& string : strings) {
      const auto size = string.utf8_size();
      if (!size || (total += *size) >= kMaxText) return false;
      ends.push_back(static_cast<u32>(total));
    }
    return true;
  });
  if (!is_text) return nb::none();
  auto write = [&](u8* out) {
    for (const Characters& string : strings) out = string.write_utf8(out);
  };
  return nb::make_tuple(filled_bytes<u8>(total, write), to_bytes(ends));
}

// This gives a new reference. The pairs of short texts repeat, so each is made once and kept.
PyObject* new_pair(u32 start, u32 end) {
  constexpr u32 kStarts = 2048, kLengths = 16;
  static PyObject* kept[kStarts * kLengths];
  PyObject** const slot = start < kStarts && end - start < kLengths ? &kept[start * kLengths + end - start] : nullptr;
  if (slot && *slot) return Py_NewRef(*slot);
  nb::object pair = nb::steal(checked(PyTuple_New(2)));
  PyTuple_SET_ITEM(pair.ptr(), 0, new_int(start));
  PyTuple_SET_ITEM(pair.ptr(), 1, new_int(end));
  PyObject_GC_UnTrack(pair.ptr());  // It holds only numbers, so the collector need never look at it.
  if (slot) *slot = Py_NewRef(pair.ptr());
  return pair.release().ptr();
}

// Equal to engine.kernels.windows.value_lists.
nb::list value_lists(const View<int64_t>& column, const View<u32>& row_ends, size_t width) {
  const int64_t* const values = column.data();
  const std::span<const u32> ends = row_ends;
  require((width == 1 || width == 2) && std::ranges::is_sorted(ends), "rows out of order");
  require(ends.empty() || ends.back() * width <= column.size(), "a value for each token");
  return list_of(ends.size(), [&](size_t row) {
    const u32 begin = row ? ends[row - 1] : 0;
    auto item = [&](size_t at) {
      const int64_t* const value = values + (begin + at) * width;
      if (width == 2) return new_pair(static_cast<u32>(value[0]), static_cast<u32>(value[1]));
      return *value < 0 ? Py_NewRef(Py_None) : new_int(static_cast<u32>(*value));
    };
    return list_of(ends[row] - begin, item).release().ptr();
  });
}

// This is false unless the row is a list or a tuple of plain numbers that could be ids.
bool read_ids(nb::handle row, std::span<const u32> sorted_skipped, Buffer<u32>& ids) {
  if (!PyList_CheckExact(row.ptr()) && !PyTuple_CheckExact(row.ptr())) return false;
  const std::span items(PySequence_Fast_ITEMS(row.ptr()), static_cast<size_t>(PySequence_Fast_GET_SIZE(row.ptr())));
  ids.clear();
  u32* out = ids.room(items.size());
  for (PyObject* const item : items) {
    if (!PyLong_CheckExact(item)) return false;
    int overflow;
    const long id = PyLong_AsLongAndOverflow(item, &overflow);
    if (id < 0 || static_cast<unsigned long>(id) >= kMaxText) return false;
    *out = static_cast<u32>(id);
    out += sorted_skipped.empty() || !std::ranges::binary_search(sorted_skipped, *out);
  }
  ids.set_end(out);
  return true;
}

// Equal to api.decoding.TextDecoder, which sees to each row that is None here. `errors` is None for bytes.
nb::list decode_rows(const IdFormatter& formatter, const Stages& stages, const nb::list& rows, const View<u32>& skipped,
                     const std::optional<std::string>& errors) {
  Buffer<u32> ids;
  Block block;
  auto decode_row = [&](nb::handle row) -> PyObject* {
    if (!read_ids(row, skipped, ids)) return nullptr;
    block.begin_words();
    try {
      block.add_document([&](Buffer<u8>& text) { formatter.write_row({ids.data(), ids.size()}, true, true, text); });
    } catch (const UnknownId&) {
      return nullptr;
    }
    if (errors && !stages.empty() && !is_utf8(block.text.begin(), block.text.end())) return nullptr;
    run(stages, block);
    const std::string_view text = block.pieces[0].is_text() ? block.view(block.pieces[0]) : "";
    const auto size = static_cast<Py_ssize_t>(text.size());
    if (!errors) return checked(PyBytes_FromStringAndSize(text.data(), size));
    PyObject* const decoded = PyUnicode_DecodeUTF8(text.data(), size, errors->c_str());
    if (!decoded) PyErr_Clear();
    return decoded;
  };
  nb::list texts;
  for (nb::handle row : rows) {
    PyObject* const text = decode_row(row);
    texts.append(text ? nb::steal(text) : nb::none());
  }
  return texts;
}

nb::tuple align(Aligner& self, const nb::bytes& data, const View<u32>& ends, u32 terminator_size, u64 first_number,
                const View<u32>& allowed) {
  const Documents documents{view_of(data), ends, terminator_size, false};
  const size_t size = data.size();
  unlocked_if_large(size, [&] { self.align(documents, first_number, allowed, *self.cache->table_for(size)); });
  nb::dict spellings;
  for (const auto& [index, text] : self.spellings) {
    const auto size = static_cast<Py_ssize_t>(text.size());
    spellings[nb::int_(index)] = nb::steal(checked(PyUnicode_DecodeUTF8(text.data(), size, "surrogateescape")));
  }
  nb::tuple results = nb::make_tuple(to_bytes(self.ids), to_bytes(self.ends), to_bytes(self.word_ids),
                                     to_bytes(self.offsets), to_bytes(self.first_offsets), spellings,
                                     to_bytes(self.is_plain), self.special_tokens(), self.dropped());
  self.finish_block();
  return results;
}

void bind_aligner(nb::module_& m) {
  nb::class_<Trimming>(m, "Trimming")
      .def("__init__", [](Trimming* self, const vector<bool>& spares_prefix, const vector<u32>& spaces,
                          const nb::dict& vocab) { new (self) Trimming(spares_prefix, spaces, entries_of(vocab)); });
  nb::class_<Aligner>(m, "Aligner")
      .def("__init__",
           [](Aligner* self, const Stages& stages, const Stages& finer, std::shared_ptr<const Model> model,
              std::shared_ptr<const Trimming> trimming, std::optional<u32> shown_unknown,
              std::shared_ptr<SharedCache> cache) {
             new (self) Aligner(stages, finer, std::move(model), std::move(trimming), shown_unknown.value_or(kNone),
                                std::move(cache), raise_if_interrupted);
           })
      .def("set_dropout", &Aligner::set_dropout)
      .def("align", &align);
}

using Patterns = std::pair<View<Part>, View<Part>>;
using Values = std::tuple<Patterns, View<int32_t>, View<int32_t>, size_t, u32>;

Windows::Patterns patterns_of(const Patterns& patterns) { return {patterns.first, patterns.second}; }

Windows::Values checked_values(const Windows& windows, const Values& column) {
  const auto& [patterns, own, first, width, pad] = column;
  const Windows::Values values{patterns_of(patterns), own, first, width, pad};
  windows.check(values);
  return values;
}

void bind_windows(nb::module_& m) {
  static constexpr auto as_tuple = [](Misfits found) {
    return nb::make_tuple(found.examples, found.tokens, found.excess, found.first);
  };
  nb::exception<Uncuttable>(m, "UncuttableError");
  nb::class_<Windows>(m, "Windows")
      .def("__init__",
           [](Windows* self, const View<u32>& ids, const View<u32>& ends, const View<u8>& sizes,
              const Patterns& patterns, std::optional<std::tuple<u64, u64, u32, bool>> cut,
              std::tuple<u32, u64, bool> admission) {
             std::optional<Truncation> truncation;
             if (cut) truncation = {std::get<0>(*cut), std::get<1>(*cut), std::get<2>(*cut), std::get<3>(*cut)};
             const Rows texts{ids, ends};
             const auto parts = patterns_of(patterns);
             unlocked_if_large(ends.size_bytes(), [&] {
               new (self) Windows(texts, sizes, parts, truncation,
                                  {std::get<0>(admission), std::get<1>(admission), std::get<2>(admission)});
             });
           })
      .def_prop_ro("longest", &Windows::longest)
      .def_prop_ro("too_short", [](const Windows& self) { return as_tuple(self.too_short); })
      .def_prop_ro("too_long", [](const Windows& self) { return as_tuple(self.too_long); })
      .def("pad", &Windows::pad)
      .def("common_length", &Windows::common_length)
      .def("first_rows", [](const Windows& self) { return to_list(self.first_rows()); })
      .def("row_ends",
           [](const Windows& self) { return filled_bytes<u32>(self.size(), [&](u32* out) { self.row_ends(out); }); })
      .def("packed",
           [](const Windows& self, const Values& column) {
             const Windows::Values values = checked_values(self, column);
             return filled_bytes<int32_t>(self.total() * values.width, [&](int32_t* out) { self.gather(values, out); });
           })
      .def("gather", [](const Windows& self, const vector<Values>& columns) {
        vector<Windows::Values> all;
        size_t widths = 0;
        for (const Values& column : columns) widths += all.emplace_back(checked_values(self, column)).width;
        const u64 total = self.total();
        const auto size = static_cast<Py_ssize_t>(total * widths * sizeof(int64_t));
        auto data = nb::steal(checked(PyByteArray_FromStringAndSize(nullptr, size)));
        auto* out = reinterpret_cast<int64_t*>(PyByteArray_AsString(data.ptr()));
        for (const Windows::Values& values : all) {
          self.gather(values, out);
          out += total * values.width;
        }
        return data;
      });
}

void bind_tables(nb::module_& m) {
  m.def("best_fit", [](const View<u32>& lengths, u32 capacity) {
    NewRows rows;
    unlocked_if_large(lengths.size_bytes(), [&] { best_fit(lengths, capacity, rows); });
    return nb::make_tuple(to_bytes(rows.ids), to_bytes(rows.ends));
  });
  m.def("json_rows", [](const vector<std::tuple<nb::bytes, u32, nb::bytes, View<u32>>>& columns, const nb::bytes& end) {
    vector<JsonColumn> all;
    size_t size = 0;
    for (const auto& [opening, kind, data, ends] : columns) {
      all.push_back({view_of(opening), kind, view_of(data), ends});
      size += data.size();
    }
    const std::string_view closing = view_of(end);
    Buffer<u8> out;
    out.room(2 * size);
    unlocked_if_large(size, [&] { json_rows(all, closing, out); });
    return to_bytes(out);
  });
}

}  // namespace

void bind_calls(nb::module_& m) {
  bind_aligner(m);
  bind_windows(m);
  bind_tables(m);
  m.def("total_length", &total_length);
  m.def("join_texts", &join_texts);
  m.def("value_lists", &value_lists);
  m.def("decode_rows", &decode_rows);
}

}  // namespace tokcli
