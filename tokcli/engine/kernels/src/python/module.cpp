// The Python face of the encoding and decoding kernels. engine/kernels/_native.pyi gives the types.
#include "encoding/encoder.hpp"
#include "encoding/row_sort.hpp"
#include "encoding/rows.hpp"
#include "encoding/text_counts.hpp"
#include "models/byte_bpe.hpp"
#include "models/merge_recovery.hpp"
#include "models/trie_models.hpp"
#include "parsing/rank_files.hpp"
#include "python/python_values.hpp"
#include "python/strings.hpp"
#include "stages/quick_split.hpp"
#include "stages/rewrite.hpp"
#include "stages/vocab_split.hpp"

namespace tokcli {

void bind_calls(nb::module_& m);
void bind_file_starts(nb::module_& m);
void bind_json(nb::module_& m);
void bind_training(nb::module_& m);

template <>
inline constexpr auto kElementName<RowEntry> = nb::detail::const_name("RowEntry");

namespace {

// Raise it whenever Python comes to call the module differently, and engine/kernels/backend.py's too.
constexpr int kInterfaceVersion = 16;

using std::string;
using std::vector;
using OptionalId = std::optional<u32>;

Rewrite::Ask asking(nb::callable rewrite) {
  return [rewrite = std::move(rewrite)](const vector<string>& clusters) {
    nb::gil_scoped_acquire locked;
    vector<string> answers;
    for (const string& cluster : clusters) {
      answers.emplace_back(view_of(nb::cast<nb::bytes>(rewrite(nb::bytes(cluster.data(), cluster.size())))));
    }
    return answers;
  };
}

void bind_stages(nb::module_& m) {
  using ScannerPointer = std::shared_ptr<const Scanner>;
  nb::class_<Scanner>(m, "Scanner");
  nb::class_<TwoWayScanner, Scanner>(m, "TwoWayScanner")
      .def("__init__", [](TwoWayScanner* self, const vector<u32>& class_starts, const vector<u8>& classes,
                          const nb::list& backward, const nb::list& forward) {
        new (self) TwoWayScanner(class_starts, classes, views_of(backward), views_of(forward));
      });
  nb::class_<RunScanner, Scanner>(m, "RunScanner").def(nb::init<vector<u32>, vector<u8>>());
  nb::class_<PlainScanner, Scanner>(m, "PlainScanner")
      .def(nb::init<vector<u32>, vector<u8>, vector<u16>, std::array<bool, 4>>());
  nb::class_<VocabScanner, Scanner>(m, "VocabScanner")
      .def(
          "__init__",
          [](VocabScanner* self, std::optional<ScannerPointer> first, const View<u8>& table) {
            const auto pairs = std::make_unique<AdjacentPairs>();
            require(table.size() == sizeof *pairs, "not a table of pairs");
            std::memcpy(static_cast<void*>(pairs.get()), table.data(), sizeof *pairs);
            new (self) VocabScanner(first.value_or(nullptr), *pairs);
          },
          nb::arg().none(), nb::arg());
  m.def("adjacent_pairs",
        [](const nb::dict& vocab, const nb::dict& whole_words, const vector<u32>& alphabet, const string& marker) {
          const auto pairs = std::make_unique<AdjacentPairs>();
          for_each_token(vocab, alphabet, [&](std::string_view token) { pairs->add_token(token, marker, " "); });
          for_each_token(whole_words, alphabet, [&](std::string_view token) { pairs->add_whole_word(token); });
          return nb::bytes(pairs.get(), sizeof *pairs);
        });
  nb::class_<Stage>(m, "Stage");
  nb::class_<Split, Stage>(m, "Split").def(nb::init<ScannerPointer, std::array<bool, 2>>());
#ifdef TOKCLI_WIDE
  if (has_wide_vectors()) {
    nb::class_<QuickSplit, Stage>(m, "QuickSplit")
        .def(
            "__init__",
            [](QuickSplit* self, std::shared_ptr<const PlainScanner> plain,
               std::optional<std::shared_ptr<const VocabScanner>> vocab, bool splits_on_lines, bool splits_on_case,
               bool has_end_rule, u32 most_digits) {
              new (self) QuickSplit(std::move(plain), vocab.value_or(nullptr),
                                    {splits_on_lines, splits_on_case, has_end_rule, most_digits});
            },
            nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  }
#endif
  nb::class_<Replace, Stage>(m, "Replace").def(nb::init<ScannerPointer, string>());
  nb::class_<ReplaceStart, Stage>(m, "ReplaceStart").def(nb::init<std::shared_ptr<const PlainScanner>, string>());
  nb::class_<Prefix, Stage>(m, "Prefix").def(nb::init<string, vector<string>, bool>());
  nb::class_<Strip, Stage>(m, "Strip").def(nb::init<vector<u32>, bool, bool>());
  nb::class_<ByteLevel, Stage>(m, "ByteLevel").def(nb::init<vector<string>>());
  nb::class_<EndChunks, Stage>(m, "EndChunks").def("__init__", [](EndChunks* self, const nb::dict& chunks) {
    new (self) EndChunks(entries_of(chunks));
  });
  nb::class_<Rewrite, Stage>(m, "Rewrite")
      .def("__init__",
           [](Rewrite* self, const vector<u32>& changes, const vector<u32>& joiners, const vector<u32>& leaders,
              const vector<string>& ascii, nb::callable rewrite, nb::callable track) {
             new (self) Rewrite(changes, joiners, leaders, ascii, asking(std::move(rewrite)), asking(std::move(track)));
           });
  nb::class_<FindTokens, Stage>(m, "FindTokens")
      .def("__init__", [](FindTokens* self, const nb::dict& spellings,
                          const vector<std::tuple<u32, bool, bool, bool, bool>>& fields, bool literal_special,
                          const vector<u32>& spaces, const vector<u32>& word_chars) {
        vector<AddedToken> tokens;
        for (auto [id, word, lstrip, rstrip, special] : fields) tokens.push_back({id, word, lstrip, rstrip, special});
        new (self) FindTokens(entries_of(spellings), tokens, literal_special, spaces, word_chars);
      });
}

void bind_models(nb::module_& m) {
  nb::exception<Unencodable>(m, "UnencodableError");
  nb::class_<Model>(m, "Model");
  nb::class_<Bpe, Model>(m, "Bpe").def(
      "__init__",
      [](Bpe* self, const vector<std::array<u32, 3>>& symbols, const View<u32>& merges, const View<u64>& merge_table,
         const nb::dict& whole_words, OptionalId unk_id, const vector<u32>& byte_ids, const string& prefix,
         const string& suffix, bool has_unk_token, bool fuse_unk) {
        new (self) Bpe(symbols, merges, merge_table, entries_of(whole_words), unk_id.value_or(kNone), byte_ids,
                       {prefix, suffix, has_unk_token, fuse_unk});
      },
      nb::keep_alive<1, 4>());
  nb::class_<ByteBpe, Model>(m, "ByteBpe")
      .def(
          "__init__",
          [](ByteBpe* self, std::shared_ptr<const Bpe> model, const std::array<u32, 256>& byte_ids,
             const View<u32>& units, const nb::dict& whole_words) {
            require(units.size_bytes() == sizeof(ByteUnits), "not a table of units");
            new (self) ByteBpe(std::move(model), byte_ids, *reinterpret_cast<const ByteUnits*>(units.data()),
                               entries_of(whole_words));
          },
          nb::keep_alive<1, 4>());
  m.def("byte_units", [](const Bpe& model, const View<u32>& merges, const std::array<u32, 256>& byte_ids) {
    ByteUnits* units = nullptr;
    nb::bytes table = blank_bytes(1, units);
    units->fill(merges, model.ranks(), byte_ids);
    return table;
  });
  m.def("merge_table", [](const View<u32>& merges, const std::unordered_set<u32>& hidden) {
    const MergeRanks ranks(merges, [&](u32 id) { return hidden.empty() || !hidden.contains(id); });
    return filled_bytes<u64>(ranks.table_size(), [&](u64* out) { ranks.write_table(out); });
  });
  m.def("unreachable_tokens", [](const Model& model, const nb::dict& pieces) {
    nb::dict unreachable;
    ModelSpace space;
    space.poll = [] {};
    Buffer<u32> ids;
    for (auto [token, id] : pieces) {
      const std::string_view text = utf8_of(token);
      ids.clear();
      try {
        if (!text.empty()) model.encode(bytes_of(text), bytes_of(text) + text.size(), ids, space);
      } catch (const Unencodable&) {
        ids.clear();
      }
      if (std::exchange(space.dropped, 0) || ids.size() != 1 || ids[0] != nb::cast<u32>(id)) unreachable[token] = id;
    }
    return unreachable;
  });
  nb::class_<WordLevel, Model>(m, "WordLevel")
      .def("__init__", [](WordLevel* self, const nb::dict& pieces, OptionalId unk_id) {
        new (self) WordLevel(entries_of(pieces), unk_id.value_or(kNone));
      });
  nb::class_<WordPiece, Model>(m, "WordPiece")
      .def("__init__",
           [](WordPiece* self, const nb::dict& pieces, OptionalId unk_id, const string& prefix, u64 max_word_length) {
             new (self) WordPiece(entries_of(pieces), unk_id.value_or(kNone), prefix, max_word_length);
           });
  nb::class_<Unigram, Model>(m, "Unigram")
      .def("__init__", [](Unigram* self, const nb::dict& pieces, const vector<double>& scores, double unk_score,
                          OptionalId unk_id, const vector<u32>& byte_ids, bool is_single_precision) {
        new (self)
            Unigram(entries_of(pieces), scores, unk_score, unk_id.value_or(kNone), byte_ids, is_single_precision);
      });
  m.def("short_tokens", [](const nb::dict& vocab, Py_ssize_t longest, const string& marks) {
    nb::dict tokens;
    for (auto [token, id] : vocab) {
      const bool is_short = PyUnicode_GetLength(token.ptr()) <= longest;
      const Py_UCS4 first = is_short || marks.empty() ? 0 : PyUnicode_READ_CHAR(token.ptr(), 0);
      if (is_short || (first < 0x80 && marks.find(static_cast<char>(first)) != marks.npos)) tokens[token] = id;
    }
    return tokens;
  });
  m.def("resolve_merges", &resolve_merges);
  m.def("plain_rank_file", [](const nb::bytes& data, const std::array<Py_UCS2, 256>& alphabet) -> nb::object {
    RankFile file;
    if (!file.read(view_of(data))) return nb::none();
    nb::dict vocab;
    vector<Py_UCS2> spelled;
    for (u32 id = 0; id < file.size(); ++id) {
      spelled.clear();
      for (const u8 byte : file.token(id)) spelled.push_back(alphabet[byte]);
      vocab[nb::steal(checked(PyUnicode_FromKindAndData(PyUnicode_2BYTE_KIND, spelled.data(), spelled.size())))] = id;
    }
    return nb::make_tuple(vocab, to_bytes(file.merge_ids));
  });
  m.def("last_splits", [](const nb::list& tokens, const View<u32>& ranks) {
    vector<std::string_view> texts;
    for (nb::handle token : tokens) texts.push_back(utf8_of(token));
    Buffer<u32> splits;
    last_splits(texts, ranks, splits);
    return to_bytes(splits);
  });
}

// `results` makes Python's values of what the encoder holds.
template <class Results>
nb::tuple run(Encoder& encoder, const Documents& documents, u64 first_number, Results results) {
  const size_t size = documents.data.size();
  unlocked_if_large(size, [&] { encoder.encode(documents, first_number, *encoder.cache->table_for(size)); });
  nb::tuple values = results();
  encoder.finish_block();
  return values;
}

void bind_encoder(nb::module_& m) {
  nb::class_<SharedCache>(m, "SharedCache").def(nb::init<>()).def_prop_ro("restarts", &SharedCache::restarts);
  nb::class_<Encoder>(m, "Encoder")
      .def("__init__",
           [](Encoder* self, const Stages& before_cache, const Stages& after_cache, std::shared_ptr<const Model> model,
              std::shared_ptr<SharedCache> cache) {
             new (self) Encoder(before_cache, after_cache, std::move(model), std::move(cache), raise_if_interrupted);
           })
      .def("set_dropout", &Encoder::set_dropout)
      .def("set_late_merges", &Encoder::set_late_merges)
      .def("encode",
           [](Encoder& self, const nb::bytes& data, const View<u32>& ends, u32 terminator_size, bool resumes,
              u64 first_number) {
             Documents documents{view_of(data), ends, terminator_size, resumes};
             return run(self, documents, first_number, [&] {
               return nb::make_tuple(to_bytes(self.ids), to_bytes(self.ends), self.special_tokens(), self.dropped);
             });
           })
      .def("encode_text", [](Encoder& self, const nb::bytes& data) {
        u32 end = static_cast<u32>(data.size());
        Documents document{view_of(data), {&end, 1}, 0, false};
        return run(self, document, 0,
                   [&] { return nb::make_tuple(to_list({self.ids.begin(), self.ids.end()}), self.dropped); });
      });
}

void bind_blocks(nb::module_& m) {
  m.def("utf8", [](const nb::str& text) -> nb::object {
    const Characters characters(text.ptr());
    const auto size = characters.utf8_size();
    return size ? filled_bytes<u8>(*size, [&](u8* out) { characters.write_utf8(out); }) : nb::object(nb::none());
  });
  m.def("is_utf8", [](const nb::bytes& data) {
    const std::span bytes(bytes_of(view_of(data)), data.size());
    return unlocked_if_large(bytes.size(), [&] { return is_utf8(bytes.data(), bytes.data() + bytes.size()); });
  });
  m.def("line_ends", [](const nb::bytes& data) {
    std::string_view text = view_of(data);
    require(text.size() < kNone, "a block of 4 GiB or more");
    Buffer<u32> ends;
    unlocked_if_large(text.size(), [&] { line_ends(text, ends); });
    return to_bytes(ends);
  });
  m.def("count_text", [](const nb::bytes& data, const View<u32>& ends, u32 terminator_size, const vector<u32>& spaces) {
    Documents documents{view_of(data), ends, terminator_size, false};
    return unlocked_if_large(data.size(), [&] { return count_text(documents, {spaces}); });
  });
  m.def("count_changed",
        [](const nb::bytes& data, const View<u32>& ends, u32 terminator_size, const nb::bytes& decoded) {
          Documents documents{view_of(data), ends, terminator_size, false};
          std::string_view texts = view_of(decoded);
          return unlocked_if_large(data.size(), [&] { return count_changed(documents, texts); });
        });
  m.def("count_lines", [](const nb::bytes& data) {
    const std::span bytes(bytes_of(view_of(data)), data.size());
    return unlocked_if_large(bytes.size(), [&] { return count_lines(bytes); });
  });
}

void bind_row_sort(nb::module_& m) {
  m.def("sort_rows", [](const vector<View<RowEntry>>& indexes, const vector<nb::bytes>& datas, unsigned low_bit) {
    require(indexes.size() == datas.size() && low_bit < 64, "data for each index");
    vector<RowBatch> batches;
    size_t rows = 0, size = 0;
    for (size_t at = 0; at < indexes.size(); ++at) {
      batches.push_back({indexes[at], view_of(datas[at])});
      rows += batches.back().index.size();
      size += batches.back().data.size();
    }
    RowEntry* new_index = nullptr;
    char* new_data = nullptr;
    nb::bytes index = blank_bytes(rows, new_index), data = blank_bytes(size, new_data);
    unlocked_if_large(size + rows, [&] { sort_rows(batches, low_bit, new_index, new_data); });
    return nb::make_tuple(index, data);
  });
  m.def("take_ranges", [](const nb::bytes& data, const View<u32>& starts, const View<u32>& sizes) {
    const std::string_view from = view_of(data);
    require(starts.size() == sizes.size(), "a size for each start");
    size_t total = 0;
    for (size_t at = 0; at < starts.size(); ++at) {
      require(u64{starts[at]} + sizes[at] <= from.size(), "a range past the end");
      total += sizes[at];
    }
    return filled_bytes<char>(total, [&](char* out) {
      for (size_t at = 0; at < starts.size(); ++at) out = std::copy_n(from.data() + starts[at], sizes[at], out);
    });
  });
}

void bind_rows(nb::module_& m) {
  m.def("row_lists", [](const View<u32>& ids, const View<u32>& ends) {
    nb::list rows;
    Rows{ids, ends}.for_each([&](std::span<const u32> row) { rows.append(to_list(row)); });
    return rows;
  });
  m.def("drop_ids", [](const View<u32>& ids, const View<u32>& ends, const vector<u32>& sorted_ids) {
    Rows rows{ids, ends};
    NewRows out;
    unlocked_if_large(ids.size_bytes(), [&] { drop_ids(rows, sorted_ids, out); });
    return nb::make_tuple(to_bytes(out.ids), to_bytes(out.ends));
  });
  m.def("pack_documents", [](const View<u32>& ids, const View<u8>& is_first, size_t length, u32 pad_id) {
    require(length > 0 && ids.size() == is_first.size(), "a flag for each id");
    const size_t size = (is_first.size() + length - 1) / length * length;
    auto out = nb::steal(PyByteArray_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(5 * size * sizeof(int64_t))));
    if (!out.is_valid()) throw nb::python_error();
    auto* arrays = reinterpret_cast<int64_t*>(PyByteArray_AsString(out.ptr()));
    pack_documents(ids, is_first, length, pad_id, size, arrays);
    return out;
  });
  m.def("parse_ids", [](const nb::bytes& data) -> nb::object {
    std::string_view text = view_of(data);
    NewRows out;
    if (!unlocked_if_large(text.size(), [&] { return parse_ids(text, out); })) return nb::none();
    return nb::make_tuple(to_bytes(out.ids), to_bytes(out.ends));
  });
  m.def("find_id", [](const View<u32>& ids, u32 id) {
    const auto count = unlocked_if_large(ids.size_bytes(), [&] { return std::ranges::count(ids, id); });
    return nb::make_tuple(count, count ? std::ranges::find(ids, id) - ids.begin() : 0);
  });
  m.def("narrow", [](const View<u32>& ids) {
    return filled_bytes<u16>(ids.size(), [&](u16* out) { std::ranges::copy(ids, out); });
  });
  m.def("widen", [](const View<u16>& ids) {
    return filled_bytes<u32>(ids.size(), [&](u32* out) { std::ranges::copy(ids, out); });
  });

  nb::exception<UnknownId>(m, "UnknownIdError");
  nb::class_<IdFormatter>(m, "IdFormatter")
      .def(nb::init<string>())
      .def("add_table",
           [](IdFormatter& self, const nb::list& texts) {
             vector<std::optional<std::string_view>> views;
             for (nb::handle text : texts) {
               views.push_back(text.is_none() ? std::nullopt : std::optional(view_of(nb::cast<nb::bytes>(text))));
             }
             self.add_table(views);
           })
      .def("spell_through",
           [](const IdFormatter& self, const Stages& stages, const View<u32>& ids, const View<u32>& ends,
              const nb::bytes& closing, bool has_first, bool has_last) {
             Rows rows{ids, ends};
             std::string_view after = view_of(closing);
             Buffer<u8> out;
             unlocked_if_large(ids.size_bytes(),
                               [&] { self.spell_through(stages, rows, after, has_first, has_last, out); });
             return to_bytes(out);
           })
      .def("spell", [](const IdFormatter& self, const View<u32>& ids, const View<u32>& ends, const nb::bytes& opening,
                       const nb::bytes& closing, bool has_first, bool has_last) {
        Rows rows{ids, ends};
        std::string_view before = view_of(opening), after = view_of(closing);
        Buffer<u8> out;
        out.room(ids.size_bytes() * 2);
        unlocked_if_large(ids.size_bytes(), [&] { self.spell(rows, before, after, has_first, has_last, out); });
        return to_bytes(out);
      });
}

}  // namespace
}  // namespace tokcli

NB_MODULE(_native, m) {
  nanobind::set_leak_warnings(false);  // a tokenizer may live until the interpreter exits
  m.attr("INTERFACE_VERSION") = tokcli::kInterfaceVersion;
  tokcli::bind_stages(m);
  tokcli::bind_models(m);
  tokcli::bind_encoder(m);
  tokcli::bind_training(m);
  tokcli::bind_file_starts(m);
  tokcli::bind_json(m);
  tokcli::bind_blocks(m);
  tokcli::bind_rows(m);
  tokcli::bind_row_sort(m);
  tokcli::bind_calls(m);
}
