#include <algorithm>
#include <charconv>
#include <climits>
#include <clocale>
#include <cmath>
#include <cwchar>
#include <cwctype>
#include <set>
#include <utility>

#include "engine/runtime/host_ops/host_steps.h"
#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;
using Strings = std::vector<std::string>;

Strings stringsOf(const Content& content, Workspace& workspace) {
  return workspace.stringsOf(datumOf(content));
}

Integers shapeOf(const Content& content) { return Tensor(datumOf(content).tensor).shape(); }

Contents concatenate(Contents& inputs, Workspace& workspace) {
  Integers left = shapeOf(inputs[0]), right = shapeOf(inputs[1]), shape;
  left.insert(left.begin(), std::max(left.size(), right.size()) - left.size(), 1);
  right.insert(right.begin(), left.size() - right.size(), 1);
  for (size_t k = 0; k < left.size(); ++k) {
    if (left[k] != right[k] && left[k] != 1 && right[k] != 1)
      invalidInput("shapes {} and {} do not broadcast", listOf(left), listOf(right));
    shape.push_back(left[k] == 1 ? right[k] : left[k]);
  }
  const auto sourceOf = [&](int64_t position, const Integers& own) {
    int64_t source = 0, stride = 1;
    for (size_t k = shape.size(); k-- > 0; position /= shape[k], stride *= own[k])
      source += position % shape[k] % own[k] * stride;
    return source;
  };
  const Strings heads = stringsOf(inputs[0], workspace), tails = stringsOf(inputs[1], workspace);
  const int64_t count = Tensor(Int64, shape, nullptr).elements();
  double bytes = static_cast<double>(count) * sizeof(std::string);
  workspace.admit(bytes);
  Strings joined(count);
  for (int64_t i = 0; i < count; ++i) {
    const std::string &head = heads[sourceOf(i, left)], &tail = tails[sourceOf(i, right)];
    workspace.admit(bytes += static_cast<double>(head.size() + tail.size()));
    joined[i] = head + tail;
  }
  return {workspace.textOf(shape, joined)};
}

/// Without a delimiter, at runs of white space. After `most` cuts, the rest is one piece.
Strings piecesOf(std::string_view text, const std::string& delimiter, int64_t most) {
  constexpr std::string_view space = " \t\n\v\f\r";
  Strings pieces;
  while (true) {
    if (delimiter.empty()) text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
    if (delimiter.empty() && text.empty()) return pieces;
    const size_t end = std::ssize(pieces) == most ? std::string_view::npos
                       : delimiter.empty()        ? text.find_first_of(space)
                                                  : text.find(delimiter);
    pieces.emplace_back(text.substr(0, end));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + delimiter.size());
  }
}

HostStep splitter(const Instruction& instruction) {
  return [&instruction](Contents& inputs, Workspace& workspace) -> Contents {
    Integers shape = shapeOf(inputs[0]);
    const Tensor counts(Int64, shape);
    std::vector<Strings> rows;
    size_t width = 0;
    for (const std::string& text : stringsOf(inputs[0], workspace)) {
      rows.push_back(
          piecesOf(text, instruction.text("delimiter"), instruction.integer("maxsplit", -1)));
      counts.as<int64_t>()[rows.size() - 1] = std::ssize(rows.back());
      width = std::max(width, rows.back().size());
      workspace.admit(static_cast<double>(rows.size() * width * sizeof(std::string)));
    }
    Strings padded(rows.size() * width);
    for (size_t i = 0; i < rows.size(); ++i)
      std::move(rows[i].begin(), rows[i].end(), padded.begin() + i * width);
    shape.push_back(static_cast<int64_t>(width));
    return {workspace.textOf(shape, padded), Datum{counts}};
  };
}

/// The last letter whose case the locale `name` changes. The C locale knows only ASCII; that of any
/// language has Unicode's simple mappings, except for those that have a dotless i.
wint_t lastLetterOf(const std::string& name) {
  if (name == "C" || name == "POSIX") return 'z';
  const std::string language = name.substr(0, name.find_first_of("-_."));
  const bool isLanguage =
      (language.size() == 2 || (language.size() == 3 && name != language)) &&
      std::ranges::all_of(language, [](char letter) { return letter >= 'a' && letter <= 'z'; });
  const std::set<std::string> dotless{"az", "crh", "ku", "tr", "tt"};
  if (!name.empty() && !name.starts_with("C.") && (!isLanguage || dotless.contains(language)))
    unsupported("locale \"{}\" is not supported", name);
  return WCHAR_MAX;
}

/// By Unicode's simple mappings, whatever the process's locale. Bytes that are not UTF-8 stay.
std::string inCase(std::string_view text, bool upper, wint_t lastLetter) {
  static const locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (unicode == nullptr) internalError("the system lacks the locale C.UTF-8");
  std::string changed;
  changed.reserve(text.size() * 2);  // No letter grows by more, so nothing below can throw
  const locale_t previous = uselocale(unicode);
  while (!text.empty()) {
    std::mbstate_t state{};
    wchar_t letter = 0;
    char bytes[MB_LEN_MAX] = {text[0]};
    size_t read = std::mbrtowc(&letter, text.data(), text.size(), &state), written = 1;
    if (read == 0 || read > text.size()) {
      read = 1;
    } else {
      wint_t mapped = std::char_traits<wchar_t>::to_int_type(letter);
      if (mapped <= lastLetter) mapped = upper ? std::towupper(mapped) : std::towlower(mapped);
      written = std::wcrtomb(bytes, static_cast<wchar_t>(mapped), &state);
    }
    changed.append(bytes, written <= MB_LEN_MAX ? written : 0);
    text.remove_prefix(read);
  }
  uselocale(previous);
  return changed;
}

HostStep normaliser(const Instruction& instruction) {
  const std::string action = instruction.text("case_change_action");
  const bool changes = action == "UPPER" || action == "LOWER";
  if (!changes && !action.empty() && action != "NONE")
    invalidInput("case_change_action cannot be \"{}\"", action);
  const bool exact =
      instruction.integer("is_case_sensitive") != 0 || instruction["stopwords"].texts.empty();
  const wint_t lastLetter = changes || !exact ? lastLetterOf(instruction.text("locale")) : 0;
  const auto keyOf = [=](const auto& text) {
    return exact ? text : inCase(text, false, lastLetter);
  };
  std::set<std::string> stopWords;
  for (const std::string& word : instruction["stopwords"].texts) stopWords.insert(keyOf(word));
  return [=](Contents& inputs, Workspace& workspace) -> Contents {
    Integers shape = shapeOf(inputs[0]);
    if (shape.size() != 1 && (shape.size() != 2 || shape[0] != 1))
      invalidInput("the input has shape {}, but needs [C] or [1,C]", listOf(shape));
    Strings kept;
    for (const std::string& text : stringsOf(inputs[0], workspace)) {
      if (!stopWords.contains(keyOf(text)))
        kept.push_back(changes ? inCase(text, action == "UPPER", lastLetter) : text);
    }
    if (kept.empty()) kept.emplace_back();
    shape.back() = std::ssize(kept);
    return {workspace.textOf(shape, kept)};
  };
}

/// TfIdfVectorizer.
class GramCounter {
 public:
  explicit GramCounter(const Instruction& instruction)
      : mode_(instruction.text("mode")),
        weights_(instruction["weights"].reals),
        mostSkipped_(instruction.integer("max_skip_count")) {
    const Integers& pool = instruction["pool_int64s"].integers;
    const Integers& columns = instruction["ngram_indexes"].integers;
    Integers starts = instruction["ngram_counts"].integers;
    starts.push_back(std::ssize(pool));
    if (mode_ != "TF" && mode_ != "IDF" && mode_ != "TFIDF")
      invalidInput("mode cannot be \"{}\"", mode_);
    if (starts[0] < 0 || !std::ranges::is_sorted(starts))
      invalidInput("ngram_counts does not fit the pool");
    for (const int64_t column : columns) {
      if (column < 0 || column > INT32_MAX) invalidInput("ngram_indexes holds {}", column);
      width_ = std::max(width_, column + 1);
    }
    if (!weights_.empty() && std::ssize(weights_) < width_) invalidInput("weights is too short");
    size_t gram = 0;
    for (int64_t size = 1; size < std::ssize(starts); ++size) {
      for (int64_t at = starts[size - 1]; at + size <= starts[size]; at += size, ++gram) {
        if (gram == columns.size()) invalidInput("ngram_indexes is too short");
        if (size < instruction.integer("min_gram_length") ||
            size > instruction.integer("max_gram_length"))
          continue;
        columns_[{pool.begin() + at, pool.begin() + at + size}] = columns[gram];
        longest_ = size;
      }
    }
  }

  Contents operator()(Contents& inputs, Workspace& workspace) const {
    const Tensor items = workspace.onHost(datumOf(inputs[0]));
    Integers shape = items.shape().empty() ? Integers{1} : items.shape();
    if (shape.size() > 2 || (items.type() != Int32 && items.type() != Int64))
      invalidInput("the input cannot be {}{}", nameOf(items.type()), listOf(shape));
    const int64_t length = std::exchange(shape.back(), width_);
    workspace.admit(static_cast<double>(Tensor(Float32, shape, nullptr).bytes()));
    const Tensor result(Float32, shape);
    const std::span<float> counts = result.as<float>();
    Integers gram;
    for (int64_t first = 0; first < items.elements(); ++first) {
      const int64_t row = first / length, end = (row + 1) * length;
      for (int64_t skipped = 0; skipped <= std::min(mostSkipped_, length); ++skipped) {
        gram.clear();
        for (int64_t at = first; at < end && std::ssize(gram) < longest_; at += skipped + 1) {
          gram.push_back(items.integerAt(at));
          const auto found = columns_.find(gram);
          if (found != columns_.end() && (skipped == 0 || gram.size() > 1))
            ++counts[row * width_ + found->second];
        }
      }
    }
    for (size_t i = 0; i < counts.size() && mode_ != "TF"; ++i) {
      if (mode_ == "IDF") counts[i] = std::min(counts[i], 1.0F);
      if (!weights_.empty()) counts[i] *= static_cast<float>(weights_[i % width_]);
    }
    return {Datum{result, false, {.varyingSizes = shape.size() - 1}}};
  }

 private:
  std::string mode_;
  std::vector<double> weights_;
  int64_t mostSkipped_;
  std::map<Integers, int64_t> columns_;  ///< By n-gram
  int64_t width_ = 0;
  int64_t longest_ = 0;
};

/// Floats get the fewest digits that read back exactly.
Contents print(Contents& inputs, Workspace& workspace) {
  const Tensor numbers = workspace.onHost(datumOf(inputs[0]));
  const ElementType type = numbers.type();
  Strings strings;
  for (int64_t i = 0; i < numbers.elements(); ++i) {
    const double real = numbers.realAt(i);
    strings.push_back(type == UInt64     ? std::to_string(numbers.as<uint64_t>()[i])
                      : !isFloat(type)   ? std::to_string(numbers.integerAt(i))
                      : std::isnan(real) ? "NaN"
                      : std::isinf(real) ? (real > 0 ? "INF" : "-INF")
                      : type == Float64  ? fmt::format("{}", real)
                                         : fmt::format("{}", static_cast<float>(real)));
  }
  return {workspace.textOf(numbers.shape(), strings)};
}

Contents parse(Contents& inputs, Workspace& workspace) {
  Tensor numbers(datumOf(inputs[1]).tensor.type(), shapeOf(inputs[0]));
  const Strings strings = stringsOf(inputs[0], workspace);
  for (int64_t i = 0; i < std::ssize(strings); ++i) {
    const std::string_view text = std::string_view(strings[i]).substr(strings[i][0] == '+' ? 1 : 0);
    const auto read = [&](auto& number) {
      const auto [end, failure] = std::from_chars(text.begin(), text.end(), number);
      return failure == std::errc() && end == text.end();
    };
    // Only the widest integers have values that a double lacks.
    if (numbers.type() == Int64 && read(numbers.as<int64_t>()[i])) continue;
    if (numbers.type() == UInt64 && read(numbers.as<uint64_t>()[i])) continue;
    double real = 0;
    if (!read(real)) invalidInput("\"{:.100}\" is not a number", strings[i]);
    numbers.set(i, real);
  }
  return {Datum{numbers}};
}

Contents rank(Contents& inputs, Workspace& workspace) {
  const Strings strings = stringsOf(inputs[0], workspace);
  Strings sorted = strings;
  std::ranges::sort(sorted);
  const Tensor ranks(Int64, shapeOf(inputs[0]));
  for (size_t i = 0; i < strings.size(); ++i)
    ranks.as<int64_t>()[i] = std::ranges::lower_bound(sorted, strings[i]) - sorted.begin();
  return {Datum{ranks, false, datumOf(inputs[0]).provenance}};
}

}  // namespace

HostStep stringStep(const Instruction& instruction) {
  switch (instruction.opcode) {
    case Opcode::StringConcat: return concatenate;
    case Opcode::StringSplit: return splitter(instruction);
    case Opcode::StringNormalizer: return normaliser(instruction);
    case Opcode::TfIdfVectorizer: return GramCounter(instruction);
    case Opcode::Print: return print;
    case Opcode::Rank: return rank;
    default: SMALTI_CHECK(instruction.opcode == Opcode::Parse); return parse;
  }
}

}  // namespace smalti::internal::engine
