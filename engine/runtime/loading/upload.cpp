#include "engine/runtime/loading/upload.h"

#include <atomic>

#include "engine/support/digest.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

/// More threads than this only wait for the link.
constexpr size_t mostLanes = 16;
/// A lane's pinned memory takes as long to allocate as this many pieces take to copy.
constexpr size_t piecesPerLane = 8;

struct Piece {
  const Upload* upload;
  size_t offset;
};

/// One thread's way to the device. While a piece travels, it takes its checksum and reads the next.
class Lane {
 public:
  explicit Lane(const Device& device)
      : pinned_(device.allocate(2 * digestPieceBytes, MemoryKind::Pinned)),
        queue_(device.createQueue()) {}

  PieceHash send(const Piece& piece) {
    const size_t turn = sent_ % 2;
    if (sent_++ >= 2) queue_->await(turn);
    std::byte* buffer = pinned_.get() + turn * digestPieceBytes;
    const Store::Unread& source = piece.upload->source;
    const std::span bytes(reinterpret_cast<char*>(buffer),
                          std::min(digestPieceBytes, source.bytes - piece.offset));
    source.read(piece.offset, bytes);
    queue_->copy(piece.upload->destination + piece.offset, buffer, std::ssize(bytes));
    queue_->mark(turn);
    return hashOfPiece({bytes.data(), bytes.size()});
  }
  void finish() { queue_->finish(); }

 private:
  Memory pinned_;
  std::unique_ptr<Queue> queue_;
  size_t sent_ = 0;
};

}  // namespace

std::vector<bool> upload(std::span<const Upload> uploads, const Device& device) {
  std::vector<Piece> pieces;
  std::vector<size_t> starts{0};
  for (const Upload& it : uploads) {
    for (size_t at = 0; at < it.source.bytes; at += digestPieceBytes) pieces.push_back({&it, at});
    starts.push_back(pieces.size());
  }
  std::vector<PieceHash> hashes(pieces.size());
  std::atomic<size_t> next = 0;
  // They end together, since to free pinned memory waits for the whole device.
  std::vector<std::optional<Lane>> lanes(
      std::min((pieces.size() + piecesPerLane - 1) / piecesPerLane, mostLanes));
  ops::parallelFor(lanes.size(), [&](size_t position) {
    std::optional<Lane>& lane = lanes[position];
    for (size_t i = next++; i < pieces.size(); i = next++)
      hashes[i] = (lane ? *lane : lane.emplace(device)).send(pieces[i]);
    if (lane) lane->finish();
  });

  std::vector<bool> arrived;
  for (size_t i = 0; i < uploads.size(); ++i) {
    const auto own = std::span(hashes).subspan(starts[i], starts[i + 1] - starts[i]);
    arrived.push_back(uploads[i].source.isRight(digestOfPieces(own)));
  }
  return arrived;
}

}  // namespace smalti::internal::engine
