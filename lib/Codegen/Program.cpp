// Turns the steps of planned functions into the entries of a program.

#include "headwater/Codegen/Program.h"

#include "KernelSet.h"
#include "LibraryCalls.h"
#include "Operands.h"

#include "headwater/Dialect/Plan/Cost.h"
#include "headwater/Dialect/Plan/Ranks.h"
#include "headwater/Dialect/Plan/Steps.h"
#include "headwater/Runtime/KernelAbi.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

#include <fmt/format.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;
using namespace headwater::plan;

/// A group kernel has the registers of its hungriest body, and is compiled by
/// one thread. A group with more distinct bodies becomes several launches.
static constexpr size_t kMaxGroupBodies = 12;

/// CUDA passes a kernel 4096 bytes at most. More arguments go through the table
/// of a group of one.
static constexpr size_t kMaxArguments = 4096 / sizeof(uint64_t) - 1;

/// How many nodes a label or a message names.
static constexpr size_t kMaxNames = 4;

static std::string listNodes(ArrayRef<Location> locations) {
  llvm::SmallSetVector<StringRef, 8> names;
  for (Location location : locations)
    names.insert_range(getNodeNames(location));
  std::string list =
      llvm::join(names.getArrayRef().take_front(kMaxNames), ", ");
  if (names.size() > kMaxNames)
    list += fmt::format(" and {} more", names.size() - kMaxNames);
  return list;
}

static std::string describeFault(Location location) {
  std::string nodes = listNodes(location);
  return "an index or label is out of range" +
         (nodes.empty() ? "" : " in node " + nodes);
}

static bool writesState(Operation *op) {
  return llvm::any_of(op->getResults(), [](OpResult result) {
    return isa<StateAttr>(getHome(result));
  });
}

namespace {
class EntryBuilder {
public:
  EntryBuilder(func::FuncOp function, KernelSet &kernels, StateTable &states,
               format::EntryT &entry)
      : function(function), kernels(kernels), entry(entry),
        operands(Model(function), states, entry) {}

  LogicalResult build();

private:
  struct Member {
    FusionOp fusion;
    KernelSet::Call call;
  };

  void addCommand(format::OperationUnion operation, ArrayRef<Location> sources);
  std::vector<format::Argument> getArguments(const Member &member);
  void addLaunch(ArrayRef<Member> members);
  LogicalResult addFusions(const Step &step);
  void addWait(WaitOp op);
  LogicalResult addStep(const Step &step);

  func::FuncOp function;
  KernelSet &kernels;
  format::EntryT &entry;
  Operands operands;
};
} // namespace

void EntryBuilder::addCommand(format::OperationUnion operation,
                              ArrayRef<Location> sources) {
  if (entry.nodes.empty() || !entry.nodes.back()->action.AsSegment())
    appendTo(entry.nodes).action.Set(format::SegmentT());
  auto &command = appendTo(entry.nodes.back()->action.AsSegment()->commands);
  command.operation = std::move(operation);
  command.label = listNodes(sources);
  operands.finishCommand();
}

std::vector<format::Argument> EntryBuilder::getArguments(const Member &member) {
  std::vector<format::Argument> arguments;
  uint32_t start = operands.getExtent(0);
  for (ValueRange values : {ValueRange(member.fusion->getOperands()),
                            ValueRange(member.fusion->getResults())})
    for (Value value : values)
      arguments.emplace_back(format::ArgumentKind::Address,
                             operands.getBuffer(value), start);
  auto addExtent = [&](Extent extent) {
    arguments.emplace_back(format::ArgumentKind::Extent, 0,
                           operands.getExtent(extent));
  };
  const KernelLaunch &launch = member.call.launch;
  llvm::for_each(launch.extents, addExtent);
  addExtent(std::ssize(entry.faults));
  for (Location location : launch.faults)
    entry.faults.push_back(describeFault(location));
  return arguments;
}

/// Adds one command for members that have equally many threads.
void EntryBuilder::addLaunch(ArrayRef<Member> members) {
  llvm::MapVector<unsigned, uint32_t> bodies;
  SmallVector<Location> sources;
  format::GroupLaunchT group;
  for (const Member &member : members) {
    format::GroupMemberT &added = appendTo(group.members);
    added.body =
        bodies.try_emplace(member.call.body, bodies.size()).first->second;
    added.blocks = operands.getExtent(member.call.launch.blocks);
    added.arguments = getArguments(member);
    added.traffic = operands.getExtent(getCost(member.fusion).bytes);
    sources.push_back(member.fusion->getLoc());
  }
  bool isGroup = members.size() > 1 ||
                 group.members.front()->arguments.size() > kMaxArguments;
  group.kernel =
      kernels.getKernel(llvm::to_vector(llvm::make_first_range(bodies)),
                        isGroup, writesState(members.front().fusion));

  format::OperationUnion operation;
  if (isGroup) {
    operation.Set(std::move(group));
  } else {
    format::LaunchT launch;
    launch.kernel = group.kernel;
    launch.blocks = group.members.front()->blocks;
    launch.traffic = group.members.front()->traffic;
    launch.arguments = std::move(group.members.front()->arguments);
    operation.Set(std::move(launch));
  }
  addCommand(std::move(operation), sources);
}

LogicalResult EntryBuilder::addFusions(const Step &step) {
  // Members by the kind of kernel that they can share, and then by body.
  using ByBody = llvm::MapVector<unsigned, SmallVector<Member, 1>>;
  std::map<std::pair<unsigned, bool>, ByBody> kinds;
  for (Operation *op : step) {
    if (llvm::any_of(op->getOperands(),
                     [](Value input) { return input.getDefiningOp<ViewOp>(); }))
      return op->emitOpError("cannot read a view");
    FailureOr<KernelSet::Call> call = kernels.emit(cast<FusionOp>(op));
    if (failed(call))
      return failure();
    kinds[{call->threads, writesState(op)}][call->body].push_back(
        {cast<FusionOp>(op), *call});
  }
  for (auto &[kind, byBody] : kinds) {
    SmallVector<Member> members;
    for (auto [index, alike] :
         llvm::enumerate(llvm::make_second_range(byBody))) {
      llvm::append_range(members, alike);
      if ((index + 1) % kMaxGroupBodies == 0 || index + 1 == byBody.size())
        addLaunch(std::exchange(members, {}));
    }
  }
  return success();
}

void EntryBuilder::addWait(WaitOp op) {
  format::WaitT wait;
  for (auto collective = op.getToken().getDefiningOp<CollectiveOp>();
       collective.getAfter();
       collective = collective.getAfter().getDefiningOp<CollectiveOp>())
    ++wait.collective;
  // The runtime ends a buffer's life at the last command that names it.
  for (Value array : op.getArrays())
    wait.buffers.push_back(operands.getBuffer(array));
  format::OperationUnion operation;
  operation.Set(std::move(wait));
  addCommand(std::move(operation), op.getLoc());
}

LogicalResult EntryBuilder::addStep(const Step &step) {
  Operation *op = step.front();
  if (isa<FusionOp>(op))
    return addFusions(step);
  if (isa<JoinOp>(op))
    return success();
  if (auto wait = dyn_cast<WaitOp>(op)) {
    addWait(wait);
    return success();
  }
  if (auto assume = dyn_cast<AssumeOp>(op)) {
    format::GuardT guard;
    guard.address = operands.getAddress(assume.getCondition());
    guard.description = assume.getDescription();
    appendTo(entry.nodes).action.Set(std::move(guard));
    return success();
  }
  if (auto definition = dyn_cast<ReadExtentOp>(op)) {
    format::ReadExtentT read;
    read.symbol = operands.getSymbol(definition.getCount());
    read.address = operands.getAddress(definition.getValue());
    appendTo(entry.nodes).action.Set(std::move(read));
    return success();
  }
  format::OperationUnion call;
  if (failed(describeLibraryCall(op, operands, call)))
    return failure();
  addCommand(std::move(call), op->getLoc());
  return success();
}

LogicalResult EntryBuilder::build() {
  for (auto require : function.getOps<RequireOp>()) {
    format::RequirementT &requirement = appendTo(entry.requirements);
    requirement.lhs = operands.getExtent(require.getLhs());
    requirement.rhs = operands.getExtent(require.getRhs());
    requirement.message = require.getMessage();
  }
  SmallVector<Step> steps = getSteps(function);
  for (const Step &step : ArrayRef(steps).drop_back())
    if (failed(addStep(step)))
      return failure();
  return success();
}

static LogicalResult checkPlanned(func::FuncOp function) {
  if (function.isExternal())
    return function.emitOpError("has no body");
  for (Operation &op : function.front())
    if (!isFree(&op) && op.getNumResults() > 0 && !getHome(op.getResult(0)))
      return op.emitOpError("has no buffer; run --plan-memory first");
  for (const Model::Result &result : Model(function).getResults())
    if (result.updates.empty() && !isComputed(result.value))
      return function.emitOpError("has no buffer for '")
             << result.name << "'; run --plan-memory first";
  return success();
}

static LogicalResult compileVariant(ModuleOp module, StringRef mainEntry,
                                    const DeviceInfo &device,
                                    StringRef dumpFolder,
                                    format::VariantT &variant) {
  if (!llvm::all_of(module.getOps<func::FuncOp>(), [](func::FuncOp function) {
        return succeeded(checkPlanned(function));
      }))
    return failure();
  variant.deterministic = module->hasAttr(kDeterministic);
  if (auto stage = module->getAttrOfType<IntegerAttr>(kZeroStage))
    variant.zero_stage = static_cast<int8_t>(stage.getInt());
  KernelSet kernels(device);
  StateTable states(module, variant);
  for (auto function : module.getOps<func::FuncOp>()) {
    format::EntryT &entry = appendTo(variant.entries);
    entry.name = function.getName() == "main" ? mainEntry : function.getName();
    if (failed(EntryBuilder(function, kernels, states, entry).build()))
      return failure();
  }
  if (absl::Status status = kernels.compileInto(variant, dumpFolder);
      !status.ok())
    return emitError(module.getLoc(), status.message());
  return success();
}

FailureOr<ProgramBytes> codegen::compileProgram(ArrayRef<ModuleOp> variants,
                                                StringRef entry,
                                                const DeviceInfo &device,
                                                StringRef dumpFolder) {
  if (dumpFolder.empty())
    dumpFolder = std::getenv("HEADWATER_DUMP_KERNELS");
  format::ProgramT program;
  program.version = kProgramVersion;
  program.target = device.target;
  program.features = device.features;
  for (ModuleOp module : variants)
    if (failed(compileVariant(module, entry, device, dumpFolder,
                              appendTo(program.variants))))
      return failure();

  flatbuffers::FlatBufferBuilder builder;
  FinishProgramBuffer(builder, format::Program::Pack(builder, &program));
  ProgramBytes bytes(builder.GetBufferPointer(),
                     builder.GetBufferPointer() + builder.GetSize());
  appendChecksum(bytes);
  return bytes;
}
