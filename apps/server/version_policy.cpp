// Reads the version_policy in Triton's config.pbtxt.

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>

#include "repository.h"

namespace smalti::server {
namespace {

using Tokens = std::vector<std::string_view>;

constexpr uintmax_t mostConfigBytes = 16 << 20;
constexpr std::string_view field = "version_policy";

std::string readConfig(const std::filesystem::path& config) {
  if (file_size(config) > mostConfigBytes) invalidInput("{}: it is over 16 MiB", config.string());
  std::ifstream file(config, std::ios::binary);
  if (!file) invalidInput("{}: it cannot be read", config.string());
  std::string text(std::istreambuf_iterator<char>(file), {});
  std::erase(text, '\0');  // Leaves the ASCII of UTF-16
  return text;
}

/// The words, numbers and braces of protobuf's text format. The rest only parts them.
Tokens tokensOf(std::string_view text) {
  const auto isInWord = [](uint8_t it) {
    return std::isalnum(it) || it == '_' || it == '-' || it == '.';
  };
  Tokens tokens;
  for (size_t start = 0, end = 1; start < text.size(); start = end++) {
    const char first = text[start];
    if (first == '#') {
      end = std::min(text.find_first_of("\r\n", start), text.size());
    } else if (first == '"' || first == '\'') {
      while (end < text.size() && text[end] != first) end += text[end] == '\\' ? 2 : 1;
      ++end;
      tokens.emplace_back(end <= text.size() ? "\"" : "{");  // One left open unbalances the file
    } else if (first == '{' || first == '<' || first == '}' || first == '>') {
      tokens.emplace_back(first == '{' || first == '<' ? "{" : "}");
    } else if (isInWord(first)) {
      while (end < text.size() && isInWord(text[end])) ++end;
      tokens.push_back(text.substr(start, end - start));
    }
  }
  return tokens;
}

/// The tokens of the policy, its name included. Nothing, if the braces do not pair.
std::optional<Tokens> findPolicy(const Tokens& tokens) {
  Tokens policy;
  int depth = 0;
  bool inPolicy = false;
  for (const std::string_view token : tokens) {
    if (depth == 0 && token != "{") inPolicy = token == field;
    if (inPolicy) policy.push_back(token);
    depth += (token == "{") - (token == "}");
    if (depth < 0) return std::nullopt;
  }
  return depth == 0 ? std::optional(policy) : std::nullopt;
}

/// The numbers given to the field `name`. Nothing, if the tokens say anything else.
std::optional<Versions> numbersOf(std::span<const std::string_view> tokens, std::string_view name) {
  if (!tokens.empty() && tokens[0] != name) return std::nullopt;
  Versions numbers;
  for (const std::string_view token : tokens) {
    if (token == name) continue;
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(token.begin(), token.end(), number);
    if (error != std::errc() || end != token.end()) return std::nullopt;
    numbers.insert(number);
  }
  return numbers;
}

}  // namespace

Versions versionsToServe(const std::filesystem::path& config, Versions present) {
  if (!exists(symlink_status(config))) return present;
  const std::string text = readConfig(config);
  if (text.find(field) == std::string::npos) return present;
  const std::optional<Tokens> policy = findPolicy(tokensOf(text));
  if (!policy)
    invalidInput("{}: its braces or quotes do not pair, so its version_policy is unclear",
                 config.string());
  if (policy->empty()) return present;

  // version_policy { KIND { ... } }
  if (policy->size() >= 6 && (*policy)[3] == "{") {
    const std::string_view kind = (*policy)[2];
    const std::span inside(policy->begin() + 4, policy->end() - 2);
    if (kind == "all" && inside.empty()) return present;
    if (const auto count = numbersOf(inside, "num_versions");
        kind == "latest" && count && count->size() <= 1) {
      const uint64_t kept = count->empty() ? 1 : std::max<uint64_t>(*count->begin(), 1);
      while (present.size() > kept) present.erase(present.begin());
      return present;
    }
    if (const auto named = numbersOf(inside, "versions");
        kind == "specific" && named && !named->empty()) {
      for (const uint64_t version : *named) {
        if (!present.contains(version))
          invalidInput("{}: its version_policy names version {}, which is not there",
                       config.string(), version);
      }
      return *named;
    }
  }
  invalidInput("{}: its version_policy must be one of {}", config.string(),
               "all {}, latest { num_versions: N } and specific { versions: [N, ...] }");
}

}  // namespace smalti::server
