#include <zlib.h>

#include <boost/algorithm/string/case_conv.hpp>

#include "messages.h"

namespace smalti::server {

void decompress(Request& request, int64_t mostBytes) {
  const std::string encoding = boost::to_lower_copy(request.contentEncoding);
  if (encoding.empty() || encoding == "identity") return;
  if (encoding != "gzip" && encoding != "x-gzip" && encoding != "deflate")
    throw Refusal(Status::WrongEncoding, "the content encodings are gzip and deflate");
  if (request.body.size() > UINT32_MAX)
    throw Refusal(Status::TooLarge, "a compressed body is limited to 4 GiB");

  z_stream stream{.next_in = reinterpret_cast<Bytef*>(request.body.data()),
                  .avail_in = static_cast<uInt>(request.body.size())};
  constexpr int eitherHeader = 32 + MAX_WBITS;
  if (inflateInit2(&stream, eitherHeader) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ender(&stream, inflateEnd);
  std::string plain;
  for (int state = Z_OK; state != Z_STREAM_END;) {
    char piece[1 << 16];
    stream.next_out = reinterpret_cast<Bytef*>(piece);
    stream.avail_out = sizeof piece;
    state = inflate(&stream, Z_NO_FLUSH);
    if (state != Z_OK && state != Z_STREAM_END) badRequest("the body is not whole {}", encoding);
    const int64_t bytes = std::ssize(piece) - stream.avail_out;
    if (std::ssize(plain) + bytes > mostBytes)
      throw Refusal(Status::TooLarge, "the body is over {} bytes when decompressed", mostBytes);
    request.memory.hold(bytes);
    plain.append(piece, bytes);
  }
  if (stream.avail_in > 0) badRequest("{} bytes follow the {} data", stream.avail_in, encoding);
  request.memory.release(std::ssize(request.body));
  request.body.swap(plain);
}

JsonSurvey surveyJson(std::string_view text) {
  // An element is 16 bytes, in an array that doubles as it grows. The rest are on the heap.
  constexpr int elementBytes = 32, heapBytes = 96;
  JsonSurvey survey{std::ssize(text)};
  int depth = 0;
  size_t copied = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    switch (text[i]) {
      case ',': survey.treeBytes += elementBytes; break;
      case '"':
        survey.treeBytes += heapBytes;
        for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\';
        break;
      case '[':
      case '{':
        survey.treeBytes += heapBytes;
        if (++depth > Limits::jsonDepth)
          badRequest("the JSON nests over {} deep", Limits::jsonDepth);
        break;
      case ']':
      case '}': --depth; break;
      case '-':
      case 'I':
      case 'N':
        for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
          if (!text.substr(i).starts_with(word)) continue;
          if (!survey.repaired) survey.repaired.emplace();
          *survey.repaired += fmt::format("{}\"{}\"", text.substr(copied, i - copied), word);
          survey.treeBytes += heapBytes;
          copied = i + word.size();
          i = copied - 1;
          break;
        }
        break;
      default: break;
    }
  }
  if (survey.repaired) *survey.repaired += text.substr(copied);
  return survey;
}

}  // namespace smalti::server
