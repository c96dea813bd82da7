// headwater inspect: what will be trained, what each pass gains, and where
// memory and time go.

#include "Commands.h"
#include "Page.h"

#include "headwater/Codegen/Memory.h"
#include "headwater/Dialect/Plan/Cost.h"
#include "headwater/Dialect/Plan/Plan.h"
#include "headwater/Driver/Compiler.h"
#include "headwater/Driver/Roofline.h"
#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/Training/Report.h"

#include "llvm/ADT/StringSet.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

using namespace headwater;
using namespace headwater::graph;
using Json = nlohmann::ordered_json;

static std::string describe(mlir::Type type) {
  auto array = llvm::dyn_cast<ArrayType>(type);
  if (!array)
    return "unknown";
  std::string text;
  llvm::raw_string_ostream(text) << array.getElementType();
  return text + toString(array.getShape());
}

static Json describeArguments(Model step) {
  llvm::StringSet<> updated;
  for (const Model::Result &result : step.getResults())
    updated.insert(result.updates);
  Json report = {{"inputs", Json::array()}, {"weights", Json::array()}};
  for (mlir::BlockArgument argument : step.getArguments()) {
    std::string name = getName(argument);
    Json entry = {{"name", name}, {"type", describe(argument.getType())}};
    if (getData(argument)) {
      entry["elements"] = typeOf(argument).getNumElements().getOffset();
      entry["updated"] = updated.contains(name);
      report["weights"].push_back(entry);
    } else if (getRole(argument) == Role::Input && name != kLearningRateInput &&
               name != kShareInput) {
      report["inputs"].push_back(entry);
    }
  }
  return report;
}

static Json describeWork(const Work &work) {
  return {{"ops", work.ops}, {"flops", work.flops}, {"bytes", work.bytes}};
}

static Json describeMemory(mlir::ModuleOp module,
                           const codegen::MemoryReport &memory) {
  Json peak = Json::array(), tensors = Json::array();
  for (const auto &[name, type, bytes, offset, first, last] : memory.tensors) {
    Json tensor = {{"name", name}, {"type", describe(type)}, {"bytes", bytes}};
    if (first <= memory.peakStep && memory.peakStep <= last)
      peak.push_back(tensor);
    tensor.update(
        {{"offset", offset}, {"first_step", first}, {"last_step", last}});
    tensors.push_back(std::move(tensor));
  }
  return {{"state_bytes", codegen::measureState(module)},
          {"arena_bytes", memory.arenaBytes},
          {"lower_bound_bytes", memory.lowerBound},
          {"steps", memory.steps},
          {"peak_step", memory.peakStep},
          {"peak", peak},
          {"tensors", tensors}};
}

/// Each collective, with the work that its entry has done when it starts, and
/// when it is waited for.
static Json
describeCollectives(mlir::ModuleOp module,
                    llvm::function_ref<int64_t(llvm::StringRef)> lookup) {
  Json list = Json::array();
  for (auto function : module.getOps<mlir::func::FuncOp>()) {
    std::string_view entry = function.getName();
    int64_t flops = 0, bytes = 0;
    llvm::DenseMap<mlir::Value, size_t> places;
    size_t ended = list.size();
    for (mlir::Operation &op : function.front()) {
      flops += plan::getCost(&op).flops.evaluate(lookup);
      bytes += plan::getCost(&op).bytes.evaluate(lookup);
      Json done = {{"flops", flops}, {"bytes", bytes}};
      if (auto wait = llvm::dyn_cast<plan::WaitOp>(op))
        for (; ended <= places[wait.getToken()]; ++ended)
          list[ended]["end"] = done;

      auto collective = llvm::dyn_cast<plan::CollectiveOp>(op);
      if (!collective)
        continue;
      int64_t size = 0;
      for (mlir::Value array : collective.getWholes())
        size += typeOf(array).getNumBytes().getOffset();
      places[collective.getToken()] = list.size();
      list.push_back({{"entry", entry == "main" ? kStepEntry : entry},
                      {"kind", collective.getKind()},
                      {"arrays", collective.getSources().size()},
                      {"bytes", size},
                      {"start", done}});
    }
  }
  return list;
}

static Json buildReport(const Flags &flags, const PipelineOptions &options,
                        mlir::ModuleOp module, const Statistics &statistics) {
  static constexpr std::string_view precisions[] = {"fp32", "tf32", "bf16",
                                                    "fp16"};
  Model step = Model::get(module);
  Json report = {{"model", flags.model},
                 {"device", options.device->name},
                 {"precision", precisions[size_t(options.precision)]}};
  report.update(describeArguments(step));
  report["symbols"] = Json::object();
  auto lookup = [&](llvm::StringRef name) {
    return (report["symbols"][name.str()] = statistics.lookup(name))
        .get<int64_t>();
  };
  for (const auto &[pass, before, after] : statistics.getRecords())
    report["passes"].push_back({{"pass", pass},
                                {"before", describeWork(before)},
                                {"after", describeWork(after)}});
  report["memory"] = describeMemory(
      module, codegen::measureMemory(step.getFunction(), lookup));
  if (options.zeroStage)
    report["collectives"] = describeCollectives(module, lookup);
  return report;
}

/// The records of a log. A run may be writing its last line just now.
static absl::StatusOr<Json> readLog(const std::string &path) {
  ABSL_ASSIGN_OR_RETURN(MappedFile file, MappedFile::open(path));
  Json records = Json::array();
  llvm::StringRef rest = file.getText(), line;
  for (int64_t number = 1; !rest.empty(); ++number) {
    bool isWhole = rest.contains('\n');
    std::tie(line, rest) = rest.split('\n');
    Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!record.is_object() || !record["step"].is_number()) {
      if (line.trim().empty() || (!isWhole && !records.empty()))
        continue;
      return absl::InvalidArgumentError(fmt::format(
          "{}: line {} is not a record of `train --log`", path, number));
    }
    Json &kept = records.emplace_back();
    for (const auto &[key, value] : record.items())
      if (value.is_primitive())
        kept[key] = value;
  }
  return records;
}

static absl::StatusOr<Json> profile(const Flags &flags, Compiler &compiler,
                                    mlir::ModuleOp module) {
  ABSL_ASSIGN_OR_RETURN(ProgramBytes program,
                        compiler.compile(Job::Training, module, false));
  ABSL_ASSIGN_OR_RETURN(
      std::vector<CommandTiming> timings,
      profileStep(std::move(program),
                  compiler.getSessionOptions(Job::Training, module),
                  flags.training));
  ABSL_ASSIGN_OR_RETURN(
      Roofline roofline,
      measureRoofline(*module.getContext(), compiler.getOptions().pipeline));
  if (!flags.json && flags.html.empty())
    fmt::println("{}", formatProfile(timings));

  Json commands = Json::array();
  for (const CommandTiming &timing : timings)
    commands.push_back({{"kind", timing.kind},
                        {"name", timing.name},
                        {"nodes", timing.label},
                        {"ms", timing.milliseconds},
                        {"bytes", timing.bytes},
                        {"flops", timing.flops}});
  return Json{{"bytes_per_second", roofline.bytesPerSecond},
              {"flops_per_second", roofline.flopsPerSecond},
              {"commands", commands}};
}

static void printReport(const Json &report) {
  auto text = [](const Json &value) { return value.get<std::string>(); };
  auto amount = [](const Json &value) { return formatQuantity(value); };
  fmt::println("inputs");
  for (const Json &input : report["inputs"])
    fmt::println("  {}: {}", text(input["name"]), text(input["type"]));
  for (const auto &[name, value] : report["symbols"].items())
    fmt::println("  taking {} = {}", name, value.get<int64_t>());

  double elements = 0;
  int64_t count = 0;
  fmt::println("\nweights");
  for (const Json &weight : report["weights"]) {
    if (!weight["updated"]) {
      fmt::println("  left as it is: {}", text(weight["name"]));
      continue;
    }
    ++count;
    elements += weight["elements"].get<double>();
  }
  fmt::println("  trained: {} tensors, with {} elements", count,
               llvm::StringRef(formatQuantity(elements)).trim().str());

  fmt::println("\n{:<26}{:>7}{:>13}{:>11}", "after", "ops", "products",
               "traffic");
  auto printWork = [&](const std::string &title, const Json &work) {
    fmt::println("  {:<24}{:>7}{:>9}flop{:>10}B", title,
                 work["ops"].get<int64_t>(), amount(work["flops"]),
                 amount(work["bytes"]));
  };
  printWork("import", report["passes"][0]["before"]);
  for (const Json &pass : report["passes"])
    if (pass["before"] != pass["after"])
      printWork(text(pass["pass"]), pass["after"]);

  const Json &memory = report["memory"];
  fmt::println("\nmemory\n  state: {}B\n  arena: {}B, against a least of {}B",
               amount(memory["state_bytes"]), amount(memory["arena_bytes"]),
               amount(memory["lower_bound_bytes"]));
  constexpr size_t shown = 8;
  for (size_t i = 0; i < std::min(shown, memory["peak"].size()); ++i) {
    const Json &tensor = memory["peak"][i];
    fmt::println("  {:>9}B  {}  {}", amount(tensor["bytes"]),
                 text(tensor["type"]), text(tensor["name"]));
  }
  if (report.contains("collectives"))
    fmt::println("\ncollectives");
  for (const Json &each : report.value("collectives", Json::array()))
    fmt::println("  {:<8}{:<12}{:>9}B  in {} arrays", text(each["entry"]),
                 text(each["kind"]), amount(each["bytes"]),
                 each["arrays"].get<int64_t>());
}

absl::Status headwater::inspectCommand(const Flags &flags) {
  bool canRun = !flags.training.data.empty() && flags.arch.empty();
  if (flags.profile == true && !canRun)
    return absl::InvalidArgumentError(
        "--profile runs a step, so it needs --data, and cannot have --arch");
  if (!flags.html.empty())
    ABSL_RETURN_IF_ERROR(checkWritable(flags.html));
  ABSL_RETURN_IF_ERROR(checkSpares(
      flags.html, {flags.model, flags.training.data, flags.training.log}));
  Json log;
  if (!flags.training.log.empty()) {
    ABSL_ASSIGN_OR_RETURN(log, readLog(flags.training.log));
  }

  ABSL_ASSIGN_OR_RETURN(CompilerOptions options, getTrainingOptions(flags));
  options.pipeline.fusionRemarks = options.pipeline.remarks;
  options.pipeline.remarks |= flags.html.empty();
  ABSL_ASSIGN_OR_RETURN(auto compiler, Compiler::open(flags.model, options));
  Statistics statistics(options.example);
  ABSL_ASSIGN_OR_RETURN(auto module,
                        compiler->transform(Job::Training, &statistics));
  Json report = buildReport(flags, options.pipeline, *module, statistics);
  if (!log.is_null())
    report["log"] = std::move(log);
  if (flags.profile.value_or(canRun && !flags.html.empty())) {
    // A step that does not fit is when the rest of the report is most wanted.
    absl::StatusOr<Json> times = profile(flags, *compiler, *module);
    if (times.ok())
      report["profile"] = *std::move(times);
    else if (flags.profile.has_value())
      return times.status();
    else
      fmt::println(stderr, "warning: the step was not timed: {}",
                   times.status().message());
  }

  auto dump = [&](int indent) {
    return report.dump(indent, ' ', false, Json::error_handler_t::replace);
  };
  if (flags.json)
    fmt::println("{}", dump(2));
  else if (flags.html.empty())
    printReport(report);
  return flags.html.empty() ? absl::OkStatus()
                            : writeFile(flags.html, renderPage(dump(-1)));
}
