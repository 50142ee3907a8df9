// The only file that sees Boost's Asio and Beast.

#include "http_server.h"

#include <poll.h>
#include <smalti/error.h>
#include <sys/resource.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <mutex>
#include <thread>

#include "routes.h"

namespace smalti::server {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;

using Strand = asio::strand<asio::io_context::executor_type>;
using Socket = tcp::socket::rebind_executor<Strand>::other;
using Timer = asio::steady_timer::rebind_executor<Strand>::other;

struct HttpServer::State {
  State(const Limits& limits, MemoryBudget& budget) : limits(limits), budget(budget) {}

  void accept();
  void drain();

  const Limits& limits;
  MemoryBudget& budget;
  Routes* routes = nullptr;
  std::atomic<bool> draining = false;

  std::mutex mutex;
  std::map<const Connection*, std::weak_ptr<Connection>> connections;

  asio::io_context context;
  Strand strand = asio::make_strand(context);  ///< For the rest
  tcp::acceptor::rebind_executor<Strand>::other acceptor{strand};
  asio::basic_signal_set<Strand> signals{strand};
  Timer pause{strand};
};

/// Takes one request at a time, on a strand of its own. Its pending handlers keep it alive.
class HttpServer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(State& server, Socket socket)
      : server_(server), socket_(std::move(socket)), timer_(socket_.get_executor()) {}

  /// Calls `step` on the strand.
  template <class Step>
  void post(Step step) {
    asio::post(socket_.get_executor(),
               [self = shared_from_this(), step = std::move(step)] { step(*self); });
  }

  void start(bool admitted) {
    error_code ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    if (admitted) {
      awaitRequest();
    } else {
      abandon({Status::Busy, "the server has its {} connections", server_.limits.connections});
    }
    watch();
  }

  void closeIfIdle() {
    error_code ignored;
    if (phase_ == Phase::Reading && !hasBegun() && socket_.available(ignored) == 0) close();
  }

 private:
  enum class Phase { Reading, Handling, Writing, Lingering, Closed };

  static constexpr size_t readBytes = 32 << 10;
  /// How often it looks whether the client of a request that is being handled is still there.
  static constexpr auto glanceInterval = 50ms;
  static constexpr std::string_view responseStart = "HTTP/1.1 ";

  bool hasBegun() const { return parser_->got_some() || buffer_.size() > 0; }

  void enter(Phase phase, size_t bytes = 0) {
    phase_ = phase;
    deadline_ = Clock::now() +
                seconds(server_.limits.clientSeconds + bytes / Limits::slowestBytesPerSecond);
  }

  Clock::time_point nextWatch() const {
    const Clock::duration interval =
        phase_ == Phase::Handling ? glanceInterval : seconds(server_.limits.clientSeconds);
    return std::min(deadline_, Clock::now() + interval);
  }

  /// A request moves the deadline, and seldom needs to touch the timer.
  void watch() {
    timer_.expires_at(nextWatch());
    timer_.async_wait([this, self = shared_from_this()](error_code cancelled) {
      if (cancelled || phase_ == Phase::Closed) return;
      if (phase_ == Phase::Handling && hasClientLeft()) return close();
      if (Clock::now() < deadline_) return watch();
      if (phase_ == Phase::Handling) {
        timeOut();
      } else if (phase_ == Phase::Reading && hasBegun() && !late_) {
        late_ = true;
        error_code ignored;
        std::ignore = socket_.shutdown(tcp::socket::shutdown_receive, ignored);  // Ends the read
        enter(phase_);
      } else {
        return close();
      }
      watch();
    });
  }

  /// A client that has only shut down its sending side still wants the answer. To tell it from one
  /// that has closed, this sends a byte of the response early, which the latter meets with a reset.
  bool hasClientLeft() {
    pollfd state{.fd = socket_.native_handle(), .events = POLLRDHUP};
    if (poll(&state, 1, 0) <= 0) return false;
    if ((state.revents & (POLLERR | POLLHUP)) != 0) return true;
    if (sentEarly_ < responseStart.size() &&
        send(state.fd, &responseStart[sentEarly_], 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1) {
      ++sentEarly_;
    }
    return false;
  }

  void cancelWork() {
    if (request_->cancel) request_->cancel();
  }

  void timeOut() {
    cancelWork();
    const std::chrono::duration<double> limit = request_->timeout;
    respond([&]() -> Response {
      throw Refusal(Status::TimedOut, "the request was not done within its {:g} s", limit.count());
    });
  }

  void close() {
    if (std::exchange(phase_, Phase::Closed) == Phase::Handling) {
      cancelWork();
      request_.reset();
    }
    error_code ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
    const std::scoped_lock lock(server_.mutex);
    server_.connections.erase(this);
  }

  void awaitRequest() {
    parser_.emplace();
    parser_->header_limit(Limits::headerBytes);
    parser_->body_limit(server_.limits.bodyBytes);
    request_.emplace(server_.budget);
    headOnly_ = false;
    enter(Phase::Reading);
    advance();
    if (server_.draining) closeIfIdle();
  }

  void read() {
    socket_.async_read_some(buffer_.prepare(readBytes), [this, self = shared_from_this()](
                                                            error_code error, size_t got) {
      if (phase_ == Phase::Closed) return;
      if (late_) return abandon({Status::TooSlow, "the request took too long to arrive"});
      if (error) return close();
      if (phase_ == Phase::Lingering) return read();
      if (!hasBegun()) enter(Phase::Reading);  // The time for which it was idle does not count
      buffer_.commit(got);
      advance();
    });
  }

  /// Parses what has arrived, and then reads on or hands the request over.
  void advance() try {
    while (buffer_.size() > 0 && !parser_->is_done()) {
      const bool hadHeader = parser_->is_header_done();
      const size_t before = parser_->get().body().size();
      error_code error;
      buffer_.consume(parser_->put(buffer_.data(), error));
      const size_t grown = parser_->get().body().size() - before;
      request_->memory.hold(static_cast<int64_t>(grown));
      deadline_ += seconds(grown / Limits::slowestBytesPerSecond);
      if (error == http::error::need_more && buffer_.size() <= Limits::headerBytes) break;
      if (error) throw refusalOf(error);
      if (!hadHeader && parser_->is_header_done()) acceptHeader();
    }
    if (!parser_->is_done()) return read();

    handOver();
  } catch (...) {
    abandon(std::current_exception());
  }

  void handOver() {
    const Clock::time_point arrival = Clock::now();
    phase_ = Phase::Handling;
    request_->body = std::move(parser_->get().body());
    keepAlive_ = parser_->keep_alive();
    server_.routes->handle(*request_, [self = shared_from_this(),
                                       number = ++requests_](std::function<Response()> make) {
      self->post([number, make = std::move(make)](Connection& it) { it.takeReply(number, make); });
    });
    deadline_ = request_->cancel ? arrival + request_->timeout : Clock::time_point::max();
    if (request_->cancel && nextWatch() < timer_.expiry()) watch();
  }

  void takeReply(uint64_t number, const std::function<Response()>& make) {
    if (number != requests_ || phase_ != Phase::Handling) return;  // That request was cancelled
    Clock::now() < deadline_ ? respond(make) : timeOut();
  }

  Refusal refusalOf(error_code error) const {
    if (error == http::error::body_limit)
      return {Status::TooLarge, "the body is over {} bytes", server_.limits.bodyBytes};
    if (error == http::error::header_limit || error == http::error::need_more)
      return {Status::HeaderTooLarge, "the header is over {} bytes", Limits::headerBytes};
    return {Status::BadRequest, "not an HTTP request: {}", error.message()};
  }

  void acceptHeader() {
    const auto& header = parser_->get();
    headOnly_ = header.method() == http::verb::head;
    request_->method = headOnly_ ? "GET" : std::string(header.method_string());
    request_->target = header.target();
    request_->authorization = header[http::field::authorization];
    request_->contentEncoding = header[http::field::content_encoding];
    request_->jsonLength = header[jsonLengthHeader];
    request_->fetchSite = header["Sec-Fetch-Site"];
    request_->origin = header[http::field::origin];
    request_->host = header[http::field::host];
    if (header.count(http::field::host) > 1) badRequest("there is more than one Host header");
    if (header.count(http::field::transfer_encoding) > 0 && !parser_->chunked())
      badRequest("the only transfer encoding is chunked");
    server_.routes->screen(*request_);
    enter(Phase::Reading);
    if (!parser_->is_done() && boost::beast::iequals(header[http::field::expect], "100-continue")) {
      // It must not block. The client has read its last response, or is not waiting for this.
      constexpr std::string_view proceed = "HTTP/1.1 100 Continue\r\n\r\n";
      socket_.non_blocking(true);
      asio::write(socket_, asio::buffer(proceed));
    }
  }

  /// Answers a request that has not been read to its end, and so ends the connection.
  void abandon(const Refusal& refusal) { abandon(std::make_exception_ptr(refusal)); }
  void abandon(const std::exception_ptr& failure) {
    keepAlive_ = false;
    parser_.reset();
    request_.reset();
    respond([&]() -> Response { std::rethrow_exception(failure); });
  }

  void respond(const std::function<Response()>& make) {
    response_ = server_.routes->conclude(make);
    keepAlive_ = keepAlive_ && !server_.draining;
    size_t bytes = response_.text.size();
    for (const std::string_view attachment : response_.attachments) bytes += attachment.size();
    const auto status = static_cast<unsigned>(response_.status);
    header_ = fmt::format(
        "{}{} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\nConnection: {}\r\n"
        "X-Content-Type-Options: nosniff\r\n{}\r\n",
        responseStart.substr(std::exchange(sentEarly_, 0)), status,
        std::string_view(http::obsolete_reason(http::int_to_status(status))), response_.contentType,
        bytes, keepAlive_ ? "keep-alive" : "close", response_.headers);

    std::vector<asio::const_buffer> pieces = {asio::buffer(header_), asio::buffer(response_.text)};
    for (const std::string_view attachment : response_.attachments)
      pieces.push_back(asio::buffer(attachment));
    if (headOnly_) pieces.resize(1);
    enter(Phase::Writing, bytes);
    const auto allAtOnce = [](error_code error, size_t) { return error ? 0 : size_t{1} << 30; };
    asio::async_write(socket_, pieces, allAtOnce,
                      [this, self = shared_from_this()](error_code error, size_t) {
                        std::exchange(response_, {});  // To assign would keep the text's memory
                        if (error || late_ || phase_ == Phase::Closed) return close();
                        keepAlive_ ? awaitRequest() : linger();
                      });
  }

  /// To close with bytes unread would reset the connection, and the client could lose the response.
  void linger() {
    error_code ignored;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored);
    request_.reset();
    phase_ = Phase::Lingering;
    deadline_ = Clock::now() + 2s;
    watch();
    read();
  }

  State& server_;
  Socket socket_;
  Timer timer_;
  Phase phase_ = Phase::Reading;
  Clock::time_point deadline_;
  bool late_ = false;
  bool keepAlive_ = false;
  bool headOnly_ = false;
  uint64_t requests_ = 0;
  size_t sentEarly_ = 0;  ///< Of `responseStart`

  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::optional<Request> request_;
  std::string header_;
  Response response_;
};

void HttpServer::State::accept() {
  acceptor.async_accept(asio::make_strand(context), [this](error_code error, Socket socket) {
    if (draining) return;
    if (error) {  // Out of file descriptors, say
      pause.expires_after(50ms);
      return pause.async_wait([this](error_code) { accept(); });
    }
    const std::scoped_lock lock(mutex);
    // Saying no takes a connection too, for a moment.
    if (std::ssize(connections) < 2 * limits.connections) {
      const bool admitted = std::ssize(connections) < limits.connections;
      const auto connection = std::make_shared<Connection>(*this, std::move(socket));
      connections[connection.get()] = connection;
      connection->post([admitted](Connection& it) { it.start(admitted); });
    }
    accept();
  });
}

void HttpServer::State::drain() {
  draining = true;
  signals.clear();  // A second signal ends the process
  acceptor.close();
  const std::scoped_lock lock(mutex);
  for (const auto& [address, weak] : connections) {
    if (const auto connection = weak.lock()) connection->post([](auto& it) { it.closeIfIdle(); });
  }
}

HttpServer::HttpServer(const Settings& settings, MemoryBudget& budget) try
    : state_(std::make_unique<State>(settings.limits, budget)) {
  const tcp::endpoint endpoint =
      *tcp::resolver(state_->context)
           .resolve(settings.host, std::to_string(settings.port), tcp::resolver::numeric_service)
           .begin();
  state_->acceptor.open(endpoint.protocol());
  state_->acceptor.set_option(tcp::acceptor::reuse_address(true));
  state_->acceptor.bind(endpoint);

  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
} catch (const boost::system::system_error& error) {
  throw Error(ErrorKind::InvalidInput, fmt::format("cannot listen on {}:{}: {}", settings.host,
                                                   settings.port, error.code().message()));
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const tcp::endpoint endpoint = state_->acceptor.local_endpoint();
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? '[' + address + ']' : address,
                     endpoint.port());
}

bool HttpServer::isLoopback() const {
  return state_->acceptor.local_endpoint().address().is_loopback();
}

void HttpServer::run(Routes& routes, const std::function<void()>& ready) {
  State& state = *state_;
  state.routes = &routes;
  state.signals.add(SIGTERM);
  state.signals.add(SIGINT);
  state.signals.async_wait([&](error_code, int) { state.drain(); });
  state.acceptor.listen();
  state.accept();
  ready();

  // Several even on one core, since a thread that parses a large body serves nobody else meanwhile.
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency() / 2, 3U, 12U));
  for (std::jthread& thread : threads) thread = std::jthread([&] { state.context.run(); });
}

}  // namespace smalti::server
