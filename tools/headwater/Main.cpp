// The command line of `headwater`.

#include "../headwater-opt/Opt.h"
#include "Commands.h"

#include "headwater/Runtime/Training/Tool.h"

#include "llvm/ADT/StringRef.h"

#include <CLI/CLI.hpp>

#include <filesystem>

using namespace headwater;

/// The bytes in "5.5GiB", "800 MB", "8g" or "1048576".
static int64_t parseSize(const char *flag, const std::string &text) {
  static const std::map<std::string, double> units = {
      {"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
      {"gb", 1e9},     {"tb", 1e12},   {"k", 0x1p10},   {"m", 0x1p20},
      {"g", 0x1p30},   {"t", 0x1p40},  {"kib", 0x1p10}, {"mib", 0x1p20},
      {"gib", 0x1p30}, {"tib", 0x1p40}};
  char *end = nullptr;
  double number = std::strtod(text.c_str(), &end);
  auto unit = units.find(llvm::StringRef(end).trim().lower());
  double bytes = unit == units.end() ? 0 : number * unit->second;
  if (!(bytes >= 1 && bytes < 0x1p60))
    throw CLI::ValidationError(
        flag, "expected a size such as 8GiB or 500MB, not '" + text + "'");
  return static_cast<int64_t>(bytes);
}

/// CLI11's ranges let it through.
static std::string refuseNan(const std::string &text) {
  return std::isnan(std::strtod(text.c_str(), nullptr)) ? "expected a number"
                                                        : "";
}

namespace {
/// A command, to which flags are added in groups.
class Command {
public:
  Command(CLI::App &app, Flags &flags) : app(app), flags(flags) {}

  Command &model() {
    app.add_option("MODEL", flags.model,
                   "An .onnx or .onnxtxt file, or a folder of ONNX Runtime's "
                   "training artifacts")
        ->required();
    return *this;
  }

  Command &output(const std::string &description) {
    app.add_option("-o,--output", flags.output, description)
        ->type_name("FILE")
        ->required();
    return *this;
  }

  Command &passes() {
    repeatable("--disable-pass", flags.pipeline.disabledPasses,
               "Turn one pass off")
        ->check(CLI::IsMember(getOptionalPasses()));
    app.add_flag("--check", flags.check,
                 "Compare the results before and after each pass");
    app.add_flag("--remarks", flags.pipeline.remarks,
                 "Say how far each selection moved, and why a pass left "
                 "something alone");
    choice(
        "--precision", flags.precision,
        {{"fp32", Precision::Fp32},
         {"tf32", Precision::Tf32},
         {"bf16", Precision::Bf16},
         {"fp16", Precision::Fp16}},
        "The precision of products [bf16 to train on a GPU, else the file's]");
    repeatable("--keep-float32", flags.pipeline.float32Nodes,
               "A node that half precision spares: a name, else a glob");
    return *this;
  }

  Command &sharing() {
    repeatable("--tie", flags.sharing.tie,
               "Make one weight of a matrix and its copy or transposed copy");
    repeatable("--untie", flags.sharing.untie,
               "Give each use of a weight its own copy");
    return *this;
  }

  Command &gradients() {
    PipelineOptions &options = flags.pipeline;
    app.add_option("--of", options.of,
                   "The output or inner tensor to differentiate [loss, else "
                   "the only output]")
        ->type_name("OUTPUT");
    repeatable("--wrt", options.wrt,
               "An input or weight to differentiate by: a name, else a glob "
               "[every parameter]");
    repeatable("--freeze", options.freeze, "One not to differentiate by");
    repeatable("--parameter", flags.parameters,
               "An initializer to count among the parameters");
    sharing();
    app.add_flag("--dropout", flags.dropout,
                 "Let every Dropout node drop, whatever its training_mode");
    app.add_option("--loss", options.loss, "Attach a loss to that output")
        ->check(CLI::IsMember({"cross-entropy", "mse", "bce", "l1"}));
    app.add_option("--class-axis", options.classAxis,
                   "The axis of classes, for --loss cross-entropy [the last]");
    app.add_flag("--loss-only", options.lossOnly,
                 "Drop the other outputs, as training always does");

    CLI::Option *rank =
        app.add_option("--lora-rank", options.loraRank,
                       "Train only changes of this rank to matrices")
            ->check(CLI::Range(1, 4096));
    repeatable("--lora-targets", options.loraTargets,
               "Those matrices: a name, else a glob [every linear layer's]")
        ->needs(rank);
    app.add_option("--lora-alpha", options.loraAlpha,
                   "The changes are scaled by this over the rank [the rank]")
        ->check(CLI::PositiveNumber)
        ->check(refuseNan)
        ->needs(rank);

    app.add_option("--optimizer", options.optimizer,
                   "The update [adamw; none for grad]")
        ->check(CLI::IsMember({"adamw", "adamw-hf", "adam", "sgd",
                               "sgd-momentum", "sgd-nesterov"}));
    amount("--weight-decay", flags.weightDecay, "The weight decay [0]");
    app.add_flag_callback(
        "--no-decay-vectors", [&] { options.decayVectors = false; },
        "Let no weight with fewer than two axes decay: biases and norms");
    amount("--clip-norm", flags.clipNorm,
           "The largest norm of the gradients, or 0 for no limit [1]");
    return *this;
  }

  Command &device() {
    choice("--device", flags.device,
           {{"cpu", Target::Cpu},
            {"cuda", Target::Cuda},
            {"emulated", Target::Emulated}},
           "Where to run [the GPU, if there is one]");
    return *this;
  }

  Command &sizes() {
    app.add_option_function<std::string>(
           "--memory-budget",
           [&budget = flags.training.memoryBudget](const std::string &text) {
             budget = parseSize("--memory-budget", text);
           },
           "Recompute as little as it takes to fit, say, 8GiB")
        ->type_name("SIZE");
    app.add_option_function<std::string>(
           "--bucket-size",
           [&size = flags.pipeline.bucketBytes](const std::string &text) {
             size = parseSize("--bucket-size", text);
           },
           "The gradients that ranks add up at a time [32MiB]")
        ->type_name("SIZE");
    return *this;
  }

  /// For commands that compile without running.
  Command &example() {
    app.add_option("--data", flags.training.data,
                   "Data whose first batch stands for what the step will get")
        ->type_name("FILE");
    app.add_option("--batch-size", flags.training.batchSize,
                   "The rows in that batch [8]")
        ->check(CLI::PositiveNumber);
    app.add_option("--accumulate", flags.training.accumulate,
                   "Above 1, compile a step that is made of micro-batches [1]")
        ->check(CLI::PositiveNumber);
    app.add_option("--arch", flags.arch,
                   "Compile for this GPU without needing one, or for any CPU")
        ->check(CLI::IsMember({"sm_80", "sm_86", "sm_87", "sm_89", "sm_90",
                               "sm_100", "sm_120", "x86-64-v2"}));
    app.add_flag("--deterministic", flags.training.deterministic,
                 "Compile a step that gives the same bits in every run");
    app.add_option("--seed", flags.training.seed,
                   "For the first values of adapters [0]");
    addZeroStageFlag(app, flags.training);
    app.add_option("--ranks", flags.ranks,
                   "Compile a step for any number of ranks, and estimate its "
                   "memory on this many")
        ->check(CLI::Range(1, 1 << 20));
    return *this;
  }

  /// For programs that the C API loads.
  Command &entries() {
    CLI::Option *inference =
        app.add_flag("--inference", flags.inference,
                     "Compile the model alone, as the entry `run`");
    app.add_flag("--no-evaluate", flags.noEvaluate,
                 "Leave out the entry `evaluate`");
    repeatable("--backward-of", flags.pipeline.backwardOf,
               "Compile `forward` and `backward`, which takes this output's "
               "gradient")
        ->excludes(inference);
    app.add_flag_callback(
        "--sum-batches", [&] { flags.pipeline.weighBatches = false; },
        "Add up the losses of micro-batches and ranks without weighing them");
    app.add_flag("--update-all", flags.pipeline.updateAll,
                 "Update even the weights whose gradient is known to be zero");
    repeatable("--group", flags.pipeline.groups,
               "Put weights in a parameter group, whose settings are an input")
        ->type_name("NUMBER=NAME");
    return *this;
  }

  template <typename T>
  void amount(const std::string &flag, T &value,
              const std::string &description) {
    app.add_option(flag, value, description)
        ->check(CLI::NonNegativeNumber)
        ->check(refuseNan);
  }

  CLI::App *operator->() { return &app; }
  CLI::App &operator*() { return app; }

  CLI::Option *repeatable(const std::string &flag,
                          std::vector<std::string> &values,
                          const std::string &description) {
    // A name may look like one of CLI11's own lists, as "[0]" does.
    return app
        .add_option_function<std::string>(
            flag,
            [&values](const std::string &name) { values.push_back(name); },
            description)
        ->trigger_on_parse()
        ->type_name("NAME");
  }

private:
  template <typename T>
  void choice(const std::string &flag, std::optional<T> &value,
              const std::map<std::string, T> &names,
              const std::string &description) {
    app.add_option_function<std::string>(
           flag,
           [&value, names](const std::string &name) { value = names.at(name); },
           description)
        ->check(CLI::IsMember(names));
  }

  CLI::App &app;
  Flags &flags;
};
} // namespace

int main(int argc, char **argv) {
  if (std::filesystem::path(argv[0]).stem() == "headwater-opt")
    return optMain(argc, argv);

  CLI::App app("Compiles ONNX models for training.", "headwater");
  app.set_version_flag("--version", "Headwater " HEADWATER_VERSION);
  app.require_subcommand(1);
  Flags flags;
  absl::Status (*chosen)(const Flags &) = nullptr;
  auto add = [&](const char *name, auto *run, const char *description) {
    return Command(*app.add_subcommand(name, description)->callback([&, run] {
      chosen = run;
    }),
                   flags);
  };

  add("optimize", optimizeCommand,
      "Write a model with the same inputs and outputs, and less work")
      .model()
      .output("The optimized model")
      .passes();

  Command grad = add("grad", gradCommand, "Write the optimized training graph");
  grad.model().output("The training graph").gradients().passes();
  grad.amount("--lr", flags.training.schedule.peak,
              "The learning rate, with --optimizer [5e-5]");
  grad->add_option("--format", flags.format,
                   "With ort, write ONNX Runtime's training artifacts into the "
                   "folder -o [standard]")
      ->check(CLI::IsMember({"standard", "ort"}));
  grad.repeatable("--keep-output", flags.pipeline.keep,
                  "An output that --loss-only and --format ort do not drop");

  Command run = add("run", runCommand, "Evaluate a graph once");
  run.model().output("An .npz or .safetensors file").device().passes();
  run->add_option("--inputs", flags.tensors, "A tensor file with the inputs")
      ->type_name("FILE");
  run->add_option("--seed", flags.training.seed, "For random ops [0]");

  Command train = add("train", trainCommand,
                      "Train, and write the model with its new weights");
  addTrainingFlags(*train.model().output("The trained model"), flags.training);
  train.gradients().device().sizes().passes();

  add("compile", compileCommand, "Compile the training step for headwater-run")
      .model()
      .output("The .hwp program; its weights go beside it, as .safetensors")
      .entries()
      .gradients()
      .device()
      .example()
      .sizes()
      .passes();

  Command merge = add("merge", mergeCommand, "Put weights back into a model");
  merge.model().output("The model with these weights").sharing();
  merge->add_option("WEIGHTS", flags.tensors, "A .safetensors or .npz file")
      ->required();

  Command inspect =
      add("inspect", inspectCommand,
          "Show what will be trained, what passes gain, and where memory goes");
  inspect.model().gradients().device().example().sizes().passes();
  inspect->add_flag("--json", flags.json, "Print the report as JSON");
  inspect->add_option("--html", flags.html, "Write the report as a web page")
      ->type_name("FILE");
  inspect
      ->add_option("--log", flags.training.log,
                   "The log of a run, for its loss curve")
      ->type_name("FILE");
  inspect->add_flag("--profile,!--no-profile", flags.profile,
                    "Run a step on --data, and time it [for --html, unless "
                    "there is --arch]");

  add("doctor", doctorCommand, "Check the devices and their libraries")
      .device();

  return runTool(app, argc, argv, [&] { return chosen(flags); });
}
