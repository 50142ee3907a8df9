// Keep-alive HTTP clients on loopback, for serving.py:
//
//     build/bin/smalti_clients PORT CLIENTS THREADS SECONDS < REQUEST
//
// Each sends the request, reads all of the response and sends again. After a quarter of a second to
// warm up, it counts for that many seconds, and prints JSON. Any status but 200 ends it.
//
// wrk reads 8 KB at a time, and so takes more of the machine for a large tensor.

#include <arpa/inet.h>
#include <fmt/core.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <iostream>
#include <iterator>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;

void check(bool holds, const char* action) {
  if (!holds) throw std::system_error(errno, std::generic_category(), action);
}

class Client {
 public:
  Client() { check(socket_ >= 0, "socket"); }
  Client(const Client&) = delete;
  ~Client() { close(socket_); }

  int connectTo(int port) const {
    const int yes = 1;
    setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    check(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
          "connect");
    return socket_;
  }

  void ask(std::string_view request) {
    asked_ = Clock::now();
    header_.clear();
    check(send(socket_, request.data(), request.size(), MSG_NOSIGNAL) == std::ssize(request),
          "send");
  }

  /// Reads what has arrived, and returns whether that was the response's end.
  bool read(std::vector<char>& buffer) {
    const ssize_t got = recv(socket_, buffer.data(), buffer.size(), 0);
    check(got >= 0, "recv");
    if (got == 0) throw std::runtime_error("the server closed a connection");
    if (header_.empty()) {  // Which loopback does not split
      header_.assign(buffer.data(), std::min<size_t>(got, 512));
      constexpr std::string_view key = "\r\nContent-Length: ";
      const size_t end = header_.find("\r\n\r\n");
      if (!header_.starts_with("HTTP/1.1 200") || end == std::string::npos)
        throw std::runtime_error(header_);
      left_ = static_cast<int64_t>(end) + 4 +
              std::stoll(header_.substr(header_.find(key) + key.size()));
    }
    return (left_ -= got) == 0;
  }

  Clock::time_point asked() const { return asked_; }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  Clock::time_point asked_;
  std::string header_;
  int64_t left_ = 0;
};

/// The latency of each response that ended between `start` and `end`.
std::vector<double> runClients(int port, int count, const std::string& request,
                               Clock::time_point start, Clock::time_point end) {
  std::vector<Client> clients(count);
  std::vector<pollfd> sockets;
  for (Client& client : clients) {
    sockets.push_back({client.connectTo(port), POLLIN});
    client.ask(request);
  }
  std::vector<char> buffer(256 << 10);
  std::vector<double> latencies;
  // Each waits for its last response, so that the server is idle afterwards.
  for (int busy = count; busy > 0;) {
    check(poll(sockets.data(), sockets.size(), -1) > 0, "poll");
    for (int i = 0; i < count; ++i) {
      if (sockets[i].revents == 0 || !clients[i].read(buffer)) continue;
      const Clock::time_point now = Clock::now();
      if (now >= end) {
        --busy;
        continue;
      }
      if (now >= start) latencies.push_back(Microseconds(now - clients[i].asked()).count());
      clients[i].ask(request);
    }
  }
  return latencies;
}

}  // namespace

int main(int count, char** words) try {
  if (count != 5) throw std::runtime_error("usage: PORT CLIENTS THREADS SECONDS < REQUEST");
  const int port = std::stoi(words[1]), clients = std::stoi(words[2]);
  const int threads = std::stoi(words[3]), seconds = std::stoi(words[4]);
  const std::string request(std::istreambuf_iterator<char>(std::cin), {});
  const Clock::time_point start = Clock::now() + std::chrono::milliseconds(250);

  std::vector<std::future<std::vector<double>>> shares(threads);
  for (int thread = 0; thread < threads; ++thread) {
    shares[thread] = std::async(std::launch::async, runClients, port, (clients + thread) / threads,
                                request, start, start + std::chrono::seconds(seconds));
  }
  std::vector<double> latencies;
  for (auto& share : shares) std::ranges::copy(share.get(), std::back_inserter(latencies));
  if (latencies.empty()) throw std::runtime_error("no response came in that time");
  std::ranges::sort(latencies);
  fmt::print("{{\"per_second\": {}, \"median_us\": {:.0f}, \"p99_us\": {:.0f}}}\n",
             latencies.size() / seconds, latencies[latencies.size() / 2],
             latencies[latencies.size() * 99 / 100]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
