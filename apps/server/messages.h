#pragma once

// HTTP's messages, as far as the routes care.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "memory_budget.h"
#include "settings.h"

namespace smalti::server {

/// The header by which KServe's binary extension parts a body's JSON from its tensors.
constexpr std::string_view jsonLengthHeader = "Inference-Header-Content-Length";

/// It lives until its response has been sent, or its client has left.
struct Request {
  explicit Request(MemoryBudget& budget) : memory(budget) {}

  std::string method;
  std::string target;
  // Headers; empty if they are absent.
  std::string authorization;
  std::string contentEncoding;
  std::string jsonLength;
  std::string fetchSite;
  std::string origin;
  std::string host;

  std::string body;
  /// Covers the body, and whatever is made of it.
  MemoryBudget::Share memory;

  // Routes sets these when it leaves the reply to a model.
  Clock::duration timeout{};
  /// Drops the work. The request is then answered without its Reply, which is ignored.
  std::function<void()> cancel;
};

struct Response {
  Status status = Status::Ok;
  std::string text;
  std::string_view contentType = "application/json";
  /// Lines of the header, each with its CRLF.
  std::string headers;
  /// These follow the text, and are not copied.
  std::vector<std::string_view> attachments;
  std::shared_ptr<const void> owner;  ///< Of the attachments
};

/// Answers a request, once and from any thread. `make` runs later on one of the server's threads,
/// and may throw.
using Reply = std::function<void(std::function<Response()> make)>;

// What is done to a request's body before a JSON parser may see it.

/// Undoes the request's Content-Encoding.
void decompress(Request& request, int64_t mostBytes);

struct JsonSurvey {
  /// At least what the parsed document takes.
  int64_t treeBytes = 0;
  /// If the text has NaN or Infinity as Python writes them, which is not JSON: the text with those
  /// as strings.
  std::optional<std::string> repaired;
};

/// Throws a Refusal if the text nests too deep.
JsonSurvey surveyJson(std::string_view text);

}  // namespace smalti::server
