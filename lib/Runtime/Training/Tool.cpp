// The training flags, and the way that every tool starts and ends.

#include "headwater/Runtime/Training/Tool.h"

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <csignal>
#include <cstring>

#include <unistd.h>

using namespace headwater;

static constexpr int kFailed = 1;
static constexpr int kBadUsage = 2;

/// Accepts a finite decimal number that is at least `least`. It passes the
/// number on without leading zeros, which CLI11 would take for octal.
template <typename T>
static CLI::Validator atLeast(T least) {
  return {[least](std::string &text) -> std::string {
            T value;
            const char *end = text.data() + text.size();
            auto result = std::from_chars(text.data(), end, value);
            if (result.ec != std::errc() || result.ptr != end ||
                !std::isfinite(float(value)) || value < least)
              return fmt::format("expected a {}number of at least {}, not '{}'",
                                 std::is_integral_v<T> ? "whole " : "", least,
                                 text);
            text = fmt::to_string(value);
            return {};
          },
          ""};
}

static void addScheduleFlags(CLI::App &command, Schedule &schedule) {
  static const std::map<std::string, Schedule::Decay> decays = {
      {"constant", Schedule::Decay::Constant},
      {"linear", Schedule::Decay::Linear},
      {"cosine", Schedule::Decay::Cosine}};
  command.add_option("--lr", schedule.peak, "The learning rate [5e-5]")
      ->transform(atLeast(0.0));
  command
      .add_option("--warmup-steps", schedule.warmupSteps,
                  "The steps over which the rate climbs from zero [0]")
      ->transform(atLeast<int64_t>(0));
  command
      .add_option_function<std::string>(
          "--schedule",
          [&](const std::string &name) { schedule.decay = decays.at(name); },
          "How the rate falls to zero after that [constant]")
      ->check(CLI::IsMember(decays));
}

void headwater::addZeroStageFlag(CLI::App &command, TrainingOptions &options) {
  command
      .add_option_function<std::string>(
          "--zero-stage",
          [&](const std::string &stage) {
            if (stage != "0" && stage != "1" && stage != "2")
              throw CLI::ValidationError(
                  "--zero-stage",
                  stage == "3"
                      ? "stage 3, which shards the weights, is not supported"
                      : "expected 0, 1 or 2, not '" + stage + "'");
            options.zeroStage = std::stoi(stage);
          },
          "What ranks shard: nothing, the optimizer's state, or the gradients "
          "too [0]")
      ->type_name("0|1|2");
}

void headwater::addTrainingFlags(CLI::App &command, TrainingOptions &options) {
  auto addCount = [&](const char *flag, auto &count, const char *description) {
    return command.add_option(flag, count, description)
        ->transform(atLeast<int64_t>(1));
  };
  command
      .add_option("--data", options.data,
                  "An .npz or .safetensors file with an array for each input")
      ->type_name("FILE")
      ->required();
  CLI::Option *evalData =
      command
          .add_option("--eval-data", options.evalData,
                      "Held-out data, whose loss is computed with dropout off")
          ->type_name("FILE");
  addCount("--eval-every", options.evalEvery,
           "The steps between evaluations [an epoch]")
      ->needs(evalData);
  addCount("--steps", options.steps, "Stop after this many steps");
  addCount("--epochs", options.epochs,
           "Stop after this many passes over the data [1, without --steps]");
  addCount("--batch-size", options.batchSize, "The rows in a batch [8]");
  addCount("--accumulate", options.accumulate,
           "The batches that make up a step [1]");
  command.add_option("--seed", options.seed, "For shuffling and dropout [0]")
      ->transform(atLeast<uint64_t>(0));
  command.add_flag_callback(
      "--no-shuffle", [&] { options.shuffle = false; },
      "Take the rows in order");
  addScheduleFlags(command, options.schedule);
  command
      .add_option("--log", options.log, "Write a line of JSON for each step")
      ->type_name("FILE");

  CLI::Option *checkpoint =
      command
          .add_option("--checkpoint", options.checkpoint,
                      "Save the run here: now and then, at its end, and on "
                      "Ctrl-C")
          ->type_name("DIR");
  addCount("--checkpoint-every", options.checkpointEvery,
           "The steps between checkpoints [500]")
      ->needs(checkpoint);
  command
      .add_flag("--resume", options.resume,
                "Go on from the checkpoint, if there is one")
      ->needs(checkpoint);
  addZeroStageFlag(command, options);
  command
      .add_option("--timeout", options.timeout,
                  "The seconds that a rank waits for the others [600]")
      ->transform(atLeast(0.5));
  command.add_flag("--deterministic", options.deterministic,
                   "Give the same bits in every run, on a GPU too");
  command.add_flag("--profile", options.profile,
                   "After training, show where a step's time goes");
}

static void exitOnSignal(int signal) {
  std::string_view message =
      signal == SIGBUS ? "error: an input file was cut short, or became "
                         "unreadable, while in use\n"
                       : "error: interrupted\n";
  (void)write(STDERR_FILENO, message.data(), message.size());
  _exit(kFailed);
}

static int fail(std::string_view message) {
  // In one write, since ranks may fail at the same time.
  if (!message.empty())
    fmt::println(stderr, "error: {}", message);
  return kFailed;
}

/// An empty path turns its flag off, but is more often an unset variable.
static void warnOfEmptyPaths(const CLI::App &command) {
  for (const CLI::Option *option : command.get_options())
    if (std::string type = option->get_type_name();
        (type == "FILE" || type == "DIR") && !option->get_required() &&
        std::ranges::count(option->results(), "") != 0)
      fmt::println(stderr, "warning: {} is ignored, since its path is empty",
                   option->get_name());
  std::ranges::for_each(command.get_subcommands(),
                        [](const CLI::App *sub) { warnOfEmptyPaths(*sub); });
}

int headwater::runTool(CLI::App &app, int argc, char **argv,
                       const std::function<absl::Status()> &body) {
  // Without these signals the write fails, and its error names the file.
  for (int signal : {SIGPIPE, SIGXFSZ})
    std::signal(signal, SIG_IGN);
  for (int signal : {SIGINT, SIGTERM, SIGBUS})
    std::signal(signal, exitOnSignal);

  try {
    app.parse(argc, argv);
    warnOfEmptyPaths(app);
    if (absl::Status status = body(); !status.ok())
      return fail(status.message());
  } catch (const CLI::ParseError &error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  } catch (const std::bad_alloc &) {
    return fail("the host is out of memory");
  } catch (const std::exception &error) {
    return fail(error.what());
  }
  if (std::fflush(stdout) != 0)
    return fail(fmt::format("cannot write to standard output: {}",
                            std::strerror(errno)));
  return 0;
}
