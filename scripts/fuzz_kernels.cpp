// A libFuzzer target for the kernels alone, with no Python. `make fuzz-kernels` builds and runs it.
//
// The first byte of an input chooses a kernel. Where a kernel is a short cut, its result is compared with the long
// way's.
#include <fuzzer/FuzzedDataProvider.h>

#include "encoding/aligner.hpp"
#include "encoding/row_sort.hpp"
#include "encoding/windows.hpp"
#include "models/trie_models.hpp"
#include "parsing/model_tables.hpp"
#include "parsing/rank_files.hpp"
#include "parsing/tables.hpp"
#include "stages/stages.hpp"
#include "training/merge_learner.hpp"

namespace tokcli {
namespace {

using Input = FuzzedDataProvider;
using std::string;
using std::vector;

const Poll kNoPoll = [] {};
const vector<string> kLetters = {"a", "b", "c", " ", "é", "猫", "▁"};

void expect(bool holds) {
  if (!holds) __builtin_trap();
}

size_t below(Input& input, size_t limit) { return input.ConsumeIntegralInRange<size_t>(0, limit - 1); }

string text_from(Input& input, size_t longest) {
  string text;
  for (size_t left = below(input, longest + 1); left; --left) text += kLetters[below(input, kLetters.size())];
  return text;
}

// Kernels may read a little past a text, which a Buffer allows for.
vector<u32> ids_of(const Model& model, const string& text, bool with_places = false) {
  Buffer<u8> padded;
  Buffer<u32> ids;
  Buffer<Span> spans;
  ModelSpace space;
  space.poll = kNoPoll;
  append(padded, text);
  if (text.empty()) return {};
  if (with_places) {
    model.tokenize(padded.begin(), padded.end(), ids, {padded.begin(), spans}, space);
  } else {
    model.encode(padded.begin(), padded.end(), ids, space);
  }
  return {ids.begin(), ids.end()};
}

struct Vocabulary {
  vector<string> tokens = kLetters;
  vector<u32> merges;

  void add_merges(Input& input, size_t most, bool may_join_words) {
    for (size_t left = below(input, most + 1); left; --left) {
      const u32 first = below(input, tokens.size()), second = below(input, tokens.size());
      const string token = tokens[first] + tokens[second];
      if (token.size() > 40 || std::ranges::count(tokens, token) ||
          (!may_join_words && token.find(' ', 1) != token.npos))
        continue;
      merges.insert(merges.end(), {first, second, static_cast<u32>(tokens.size())});
      tokens.push_back(token);
    }
  }

  std::shared_ptr<const Bpe> model(size_t first_merge = 0) const {
    vector<std::array<u32, 3>> symbols;
    for (u32 id = 0; id < kLetters.size() * 4; ++id) {
      const string& letter = kLetters[id / 4];
      symbols.push_back({decode(bytes_of(letter), bytes_of(letter) + letter.size()).point, id % 4, id / 4});
    }
    const auto used = std::span(merges).subspan(3 * first_merge);
    const MergeRanks ranks(used, [](u32) { return true; });
    const auto table = std::make_shared<vector<u64>>(ranks.table_size());
    ranks.write_table(table->data());
    // The model reads the table where it lies, so its deleter keeps that alive.
    return {new Bpe(symbols, used, *table, Entries(), kNone, {}, {}), [table](const Bpe* model) { delete model; }};
  }
};

void two_phases_and_offsets(Input& input) {
  static const auto words = std::make_shared<Split>(
      std::make_shared<RunScanner>(vector<u32>{0, ' ', ' ' + 1}, vector<u8>{2, RunScanner::kSingle, 2}),
      std::array{true, true});
  Vocabulary early;
  early.add_merges(input, 12, false);
  // No early token may hold a space at all, since this split cuts on both of its sides.
  if (std::ranges::any_of(early.tokens, [](const string& token) { return token.size() > 1 && token[0] == ' '; }))
    return;
  Vocabulary all = early;
  all.add_merges(input, 20, true);
  const auto whole = all.model();
  string data;
  vector<u32> ends, expected;
  for (size_t left = below(input, 4); left; --left) {
    const string text = text_from(input, 200);
    ends.push_back((data += text).size());
    for (const u32 id : ids_of(*whole, text)) expected.push_back(id);
  }
  const Documents documents{data, ends, 0, false};
  Encoder encoder({std::make_shared<EndChunks>(Entries()), words}, {}, early.model(), std::make_shared<SharedCache>(),
                  kNoPoll);
  encoder.set_late_merges(all.model(early.merges.size() / 3));
  Aligner aligner({}, {}, whole, std::make_shared<Trimming>(vector<bool>(), vector<u32>(), Entries()), kNone,
                  std::make_shared<SharedCache>(), kNoPoll);
  for (int round = 0; round < 2; ++round) {  // The second finds the words in the cache.
    encoder.encode(documents, 0, *encoder.cache->table_for(0));
    aligner.align(documents, 0, {}, *aligner.cache->table_for(0));
    expect(std::ranges::equal(encoder.ids, expected) && std::ranges::equal(aligner.ids, expected));
  }
}

// Making the cache takes long, so the models last. Their scores nearly tie, so that rounding decides.
void cached_unigram(Input& input) {
  static const vector<string> pieces = {"<unk>", "▁",  "a",  "b",   "c",   "é",  "ab",
                                        "bc",    "aa", "▁a", "abc", "▁ab", "ca", "éa"};
  static const auto models = [] {
    vector<std::unique_ptr<Unigram>> made;
    for (const double size : {1.1, 90.0, 4000.0}) {
      Entries entries;
      vector<double> scores;
      for (const string& piece : pieces) {
        entries.emplace_back(piece, entries.size());
        scores.push_back(static_cast<float>(-size * piece.size() * (1 + scramble(scores.size()) % 7 * 1e-6)));
      }
      made.push_back(std::make_unique<Unigram>(entries, scores, -size * 9, 0, vector<u32>(), true));
    }
    return made;
  }();
  const Unigram& model = *models[below(input, models.size())];
  const string text = text_from(input, 400);
  expect(ids_of(model, text) == ids_of(model, text, true));
}

void shared_merges(Input& input) {
  Vocabulary vocabulary;
  WordCounts counts;
  vector<string> words;
  for (size_t left = below(input, 9); left; --left) {
    if (const string word = text_from(input, 30); !word.empty()) counts.add(words.emplace_back(word), 1);
  }
  const auto spellings = std::make_shared<Spellings>();
  for (const string& token : vocabulary.tokens) spellings->append(token);
  MergeLearner learner(counts, {}, {}, vocabulary.model(), vector<u64>(kLetters.size(), 1), 1000, 1, 1, spellings,
                       kNoPoll);
  for (size_t left = below(input, 20); left; --left) {
    const u32 size = vocabulary.tokens.size();
    MergeLearner::Pair pair{static_cast<u32>(below(input, size)), static_cast<u32>(below(input, size)), 1};
    if (input.ConsumeBool()) pair = learner.take_best();
    const string token = vocabulary.tokens[pair.left] + vocabulary.tokens[pair.right];
    if (!pair.count || token.size() > 100 || std::ranges::count(vocabulary.tokens, token)) break;
    vocabulary.tokens.push_back(token);
    vocabulary.merges.insert(vocabulary.merges.end(), {pair.left, pair.right, size});
    spellings->append(token);
    learner.merge(pair.left, pair.right);
  }
  const auto model = vocabulary.model();
  u64 tokens = 0;
  for (const string& word : words) tokens += ids_of(*model, word).size();
  expect(tokens == learner.tokens());
}

void row_sort(Input& input) {
  const unsigned low_bit = below(input, 64);
  vector<RowEntry> rows(below(input, 80));
  string data;
  for (RowEntry& row : rows) {
    row = {input.ConsumeIntegral<u64>() >> below(input, 64), static_cast<u32>(below(input, 4)),
           static_cast<u32>(&row - rows.data())};
    data.append(row.size, static_cast<char>(row.tokens));
  }
  vector<RowEntry> index(rows.size());
  string sorted(data.size(), 0), expected;
  sort_rows({{rows, data}}, low_bit, index.data(), sorted.data());
  std::ranges::stable_sort(rows, {}, [&](const RowEntry& row) { return row.key >> low_bit; });
  for (const RowEntry& row : rows) expected.append(row.size, static_cast<char>(row.tokens));
  expect(sorted == expected && std::ranges::equal(rows, index, {}, &RowEntry::tokens, &RowEntry::tokens));
}

void windows(Input& input) {
  static const vector<Part> one = {{Part::kInserted, 7}, {0, Windows::kOwn}},
                            two = {{0, Windows::kOwn}, {Part::kInserted, 8}, {1, Windows::kOwn}};
  vector<u32> ends;
  vector<u8> sizes(below(input, 4));
  for (u8& size : sizes) {
    size = 1 + input.ConsumeBool();
    for (u8 text = 0; text < size; ++text) ends.push_back((ends.empty() ? 0 : ends.back()) + below(input, 30));
  }
  const Truncation cut{below(input, 40), below(input, 9), static_cast<u32>(below(input, 3)), input.ConsumeBool()};
  const vector<u32> ids(ends.empty() ? 0 : ends.back(), 1);
  const vector<int32_t> own(ids.size(), 1);
  const Admission admission{static_cast<u32>(below(input, 4)), below(input, 5), input.ConsumeBool()};
  try {
    Windows laid_out({ids, ends}, sizes, {one, two}, cut, admission);
    laid_out.pad(below(input, 50), input.ConsumeBool());
    vector<int64_t> out(laid_out.total(), -5);
    const Windows::Values values{{one, two}, own, {}, 1, 0};
    laid_out.check(values);
    laid_out.gather(values, out.data());
    expect(std::ranges::count(out, -5) == 0);
  } catch (const Uncuttable&) {
  }
}

void parsers(Input& input) {
  const bool flag = input.ConsumeBool(), other = input.ConsumeBool();
  const auto bytes = input.ConsumeRemainingBytes<char>();  // It has no room to spare, as Python's bytes have none.
  const std::string_view data(bytes.data(), bytes.size());
  Buffer<u8> texts;
  Buffer<u32> ends;
  Buffer<u64> lines;
  expect(rows_end(data, ',', flag) <= data.size() && records_end(data, flag).first <= data.size());
  cell_texts(data, other ? ',' : '\t', {flag}, 2, 1, texts, ends, lines);
  field_texts(data, "text", texts, ends);
  value_texts(data, "text", flag, other, 1, texts, ends, lines);
  expect(std::ranges::is_sorted(ends));
  if (ModelTables tables; tables.read(data)) tables.resolve_merges();
  RankFile().read(data);
}

}  // namespace
}  // namespace tokcli

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tokcli;
  static const std::array kernels = {two_phases_and_offsets, cached_unigram, shared_merges, row_sort, windows, parsers};
  if (!size) return 0;
  Input input(data + 1, size - 1);
  kernels[data[0] % kernels.size()](input);
  return 0;
}
