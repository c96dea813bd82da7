// The step log, the progress display and the profile.

#include "headwater/Runtime/Training/Report.h"

#include "headwater/Runtime/Device.h"
#include "headwater/Runtime/IO/File.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <filesystem>

#include <sys/ioctl.h>
#include <unistd.h>

using namespace headwater;
using namespace std::chrono_literals;

//===----------------------------------------------------------------------===//
// StepLog
//===----------------------------------------------------------------------===//

static constexpr std::string_view kRecordStart = R"({"step": )";

/// The length of the leading whole records that are of steps up to `lastStep`.
static size_t measureRecords(std::string_view log, int64_t lastStep) {
  size_t length = 0;
  while (log.substr(length).starts_with(kRecordStart)) {
    size_t end = log.find('\n', length);
    if (end == std::string_view::npos)
      break;
    int64_t step = 0;
    std::from_chars(&log[length + kRecordStart.size()], &log[end], step);
    if (step > lastStep)
      break;
    length = end + 1;
  }
  return length;
}

/// Whether the file is where a stream such as /dev/stdout leads.
static bool isRedirectedTo(const std::string &path) {
  std::error_code ignored;
  return std::filesystem::equivalent(path, "/dev/stdout", ignored) ||
         std::filesystem::equivalent(path, "/dev/stderr", ignored);
}

absl::Status StepLog::open() {
  // A run that was killed has logged steps that its checkpoint lacks.
  if (absl::StatusOr<MappedFile> old = MappedFile::open(path);
      old.ok() && !isRedirectedTo(path))
    if (truncate(path.c_str(), measureRecords(old->getText(), stepsDone)) != 0)
      return makeFileError(path, "write");
  file.reset(std::fopen(path.c_str(), "ae"));
  return file ? absl::OkStatus() : makeFileError(path, "write");
}

/// JSON has no NaN, and readers take a number without a point for an integer.
template <typename T>
static std::string toJson(T value) {
  if (!std::isfinite(value))
    return "null";
  std::string text = fmt::to_string(value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

absl::Status StepLog::append(const StepRecord &record) {
  if (path.empty())
    return absl::OkStatus();
  if (!file)
    ABSL_RETURN_IF_ERROR(open());
  std::string extras = record.skipped ? R"(, "skipped": true)" : "";
  if (record.lossScale)
    extras += fmt::format(R"(, "loss_scale": {})", *record.lossScale);
  if (record.evalLoss)
    extras += fmt::format(R"(, "eval_loss": {})", toJson(*record.evalLoss));
  std::string line = fmt::format(
      R"({}{}, "loss": {}, "grad_norm": {}, "step_ms": {:.3f}, )"
      R"("peak_bytes": {}, "lr": {}, "epoch": {}, "rows": {}{}}})"
      "\n",
      kRecordStart, record.step, toJson(record.loss), toJson(record.gradNorm),
      record.milliseconds, record.peakBytes, toJson(record.learningRate),
      record.epoch, record.rows, extras);
  if (std::fputs(line.c_str(), file.get()) < 0 || std::fflush(file.get()) != 0)
    return makeFileError(path, "write");
  return absl::OkStatus();
}

//===----------------------------------------------------------------------===//
// ProgressDisplay
//===----------------------------------------------------------------------===//

static constexpr std::string_view kEraseLine = "\r\033[K";
static constexpr int64_t kMostPlainLines = 100;
static constexpr int kBarWidth = 20;

/// Writes to standard error. Training goes on if nobody is reading it.
static void emit(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
}

static std::string formatDuration(double seconds) {
  auto whole = int64_t(std::min(seconds, 1e15));
  if (whole < 3600)
    return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60,
                     whole % 60);
}

static bool canRedrawLines() {
  const char *terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) &&
         !(terminal && std::string_view(terminal) == "dumb");
}

ProgressDisplay::ProgressDisplay(bool isShown)
    : isShown(isShown), isTerminal(isShown && canRedrawLines()) {}

ProgressDisplay::~ProgressDisplay() {
  if (barIsShown)
    emit("\n");
}

void ProgressDisplay::note(std::string_view text) {
  if (isShown)
    emit(fmt::format("{}{}\n", barIsShown ? kEraseLine : "", text));
  barIsShown = false;
}

void ProgressDisplay::show(const StepRecord &record) {
  // The first step pays for start-up, so it is left out of the average.
  double weight = ++stepsShown <= 2 ? 1 : 0.1;
  typicalMilliseconds =
      std::lerp(typicalMilliseconds, record.milliseconds, weight);

  // A terminal keeps a line for each tenth of the run, above the bar.
  int64_t interval = (totalSteps - 1) / (isTerminal ? 10 : kMostPlainLines) + 1;
  bool isLast = record.step == totalSteps;
  if (!record.skipped &&
      (stepsShown == 1 || isLast || record.step % interval == 0))
    note(fmt::format("step {:>{}}/{}  loss {:<#8.5g}  grad norm {:<#8.4g}  "
                     "{:.2f} ms  {}",
                     record.step, fmt::formatted_size("{}", totalSteps),
                     totalSteps, record.loss, record.gradNorm,
                     record.milliseconds, formatBytes(record.peakBytes)));
  if (record.evalLoss)
    note(fmt::format("step {:>{}}/{}  eval loss {:#.5g}", record.step,
                     fmt::formatted_size("{}", totalSteps), totalSteps,
                     *record.evalLoss));
  if (isTerminal && !isLast)
    drawBar(record);
}

void ProgressDisplay::drawBar(const StepRecord &record) {
  auto now = std::chrono::steady_clock::now();
  if (barIsShown && now - lastDrawn < 100ms)
    return;
  double seconds = typicalMilliseconds / 1e3;
  auto filled = size_t(double(record.step) / double(totalSteps) * kBarWidth);
  std::string line = fmt::format(
      "[{:<{}}] {}/{}  loss {:#.4g}  {:.0f} rows/s  {}  {} left",
      std::string(filled, '='), kBarWidth, record.step, totalSteps, record.loss,
      double(record.rows) / seconds, formatBytes(record.peakBytes),
      formatDuration(seconds * double(totalSteps - record.step)));

  // A line that wraps could not be erased.
  winsize window = {};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0)
    line.resize(std::min<size_t>(line.size(), window.ws_col - 1));
  emit(std::string(kEraseLine) + line);
  barIsShown = true;
  lastDrawn = now;
}

//===----------------------------------------------------------------------===//
// Profile
//===----------------------------------------------------------------------===//

namespace {
/// Commands added up.
struct Total {
  /// The first of the commands.
  const CommandTiming *example = nullptr;
  int64_t count = 0;
  double milliseconds = 0;
  double bytes = 0;
  double flops = 0;
};
} // namespace

/// Adds up the commands that agree in `key`, and ranks the totals by time.
static std::vector<Total> addUp(std::span<const CommandTiming> timings,
                                std::string CommandTiming::*key) {
  std::map<std::string_view, size_t> indices;
  std::vector<Total> totals;
  for (const CommandTiming &timing : timings) {
    auto [entry, isNew] = indices.try_emplace(timing.*key, totals.size());
    if (isNew)
      totals.push_back({&timing});
    Total &total = totals[entry->second];
    ++total.count;
    total.milliseconds += timing.milliseconds;
    total.bytes += double(timing.bytes);
    total.flops += double(timing.flops);
  }
  std::ranges::stable_sort(totals, std::greater(), &Total::milliseconds);
  return totals;
}

/// A node's name as one line of bounded length.
static std::string abbreviate(std::string label) {
  constexpr size_t longest = 72;
  std::ranges::replace_if(label, [](unsigned char c) { return c < ' '; }, ' ');
  if (label.size() <= longest)
    return label;
  size_t end = longest;
  // Do not cut a UTF-8 character in two.
  while (end > 0 && (label[end] & 0xc0) == 0x80)
    --end;
  return label.substr(0, end) + "...";
}

std::string headwater::formatProfile(std::span<const CommandTiming> timings) {
  std::vector<Total> kinds = addUp(timings, &CommandTiming::kind);
  double stepMilliseconds = 0;
  for (const Total &total : kinds)
    stepMilliseconds += total.milliseconds;

  std::string table = fmt::format(
      "One step, with each of its {} commands timed alone: {:.3f} ms\n"
      "{:>9} {:>6} {:>6} {:>8} {:>8}\n",
      timings.size(), stepMilliseconds, "ms", "share", "calls", "GB/s",
      "TFLOP/s");
  auto addRow = [&](const Total &total, std::string_view title) {
    double milliseconds = std::max(total.milliseconds, 1e-6);
    table += fmt::format(
        "{:9.3f} {:5.1f}% {:6} {:8.1f} {:>8}  {}\n", total.milliseconds,
        100 * total.milliseconds / std::max(stepMilliseconds, 1e-6),
        total.count, total.bytes / milliseconds / 1e6,
        total.flops > 0
            ? fmt::format("{:.3f}", total.flops / milliseconds / 1e9)
            : "-",
        title);
  };
  for (const Total &total : kinds)
    addRow(total, fmt::format("every {}", total.example->kind));
  table += '\n';
  for (const Total &total : addUp(timings, &CommandTiming::name))
    addRow(total,
           fmt::format("{} {}  {}", total.example->kind, total.example->name,
                       abbreviate(total.example->label)));
  return table;
}
