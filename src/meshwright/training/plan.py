"""Says whether a run will fit on some hardware, and how: by arithmetic, or by asking the compiler."""

from dataclasses import dataclass

from meshwright.config.load import revised
from meshwright.config.run import RunConfig
from meshwright.io.terminal import say
from meshwright.kernels.tuning import TUNING
from meshwright.models.loader import ModelLoader
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import parse_mesh
from meshwright.parallel.topology import ANY_GPU, Target
from meshwright.training import costs
from meshwright.training.planner import DoesNotFit, Planner
from meshwright.training.task import Task

_ESTIMATE = "estimate"
_COMPILER = "compiler"


@dataclass(frozen=True)
class RunPlan:
    target: str
    model: str
    parameters: int
    batch_size: int
    seq_len: int | None
    image_size: int | None
    fits: bool
    method: str  # Of `fits` and `bytes_per_device`. `methods` has each figure's.
    bytes_per_device: int
    limit_bytes: int
    parts: dict[str, int]
    mesh: dict[str, int]
    micro_batch_size: int
    num_micro_batches: int
    remat: str
    accumulator: str
    dtype: str
    attention: str
    traffic_bytes: dict[str, int]  # That a device sends in a step, by mesh axis.
    traffic_seconds: float | None  # This and the next three are None for a device whose speed is not known.
    min_step_seconds: float | None
    max_tokens_per_second: float | None
    max_examples_per_second: float | None
    methods: dict[str, str]
    settings: list[str]  # That make `train` use this layout.
    notes: list[str]
    recipe: str
    encoder_parameters: int  # Of a text encoder that runs before training, and is then freed.
    encoder_bytes_per_device: int
    active_parameters: int  # Without the experts that a token does not choose.
    trained_parameters: int  # `parameters` counts any adapters too.


def plan_run(task: type[Task], config: RunConfig, loader: ModelLoader, target: Target, compile_it: bool) -> RunPlan:
    hardware = target.for_compiler() if compile_it else target.described()
    if config.mesh and not target.present:
        parse_mesh(config.mesh, len(hardware.devices), planned_for=target.name)
    if config.compute.scan is None and not TUNING[hardware.platform].scan_layers:
        config = revised(config, {"compute.scan": False})
    return _plan(task.abstract(config, loader), target, hardware, compile_it)


def _plan(task: Task, target: Target, hardware: Hardware, compile_it: bool) -> RunPlan:
    config = task.config
    planner = Planner(task, hardware)
    first_choice = planner.attention
    notes = []
    layout = planner.surest()
    parts = planner.estimate(layout)
    total = sum(parts.values())
    fits = planner.surely_fits(layout)
    method = _ESTIMATE
    if compile_it:
        say("Compiling", f"the training step for {target.name}, with {planner.attention} attention")
        method = _COMPILER
        try:
            compiled = planner.compile(hopeless_too=True)
            layout = compiled.layout
            fits = True
            total = compiled.bytes_per_device
        except DoesNotFit as refusal:
            layout = refusal.layout or layout
            fits = False
            total = refusal.bytes_per_device or total
            method = _COMPILER if refusal.bytes_per_device else _ESTIMATE
        parts = planner.estimate(layout)
        if planner.attention != first_choice:
            # Away from a TPU, some releases of JAX write kernels in a format that is too new for their own libtpu.
            notes.append(f"{first_choice} attention did not compile here, so {planner.attention} stood in for it.")
    elif not fits and total <= 1.1 * hardware.bytes_per_device:
        notes.append("This is too close to call by arithmetic." + (" Add --compile." if target.compiles else ""))
    if not fits:
        notes.append(f"This is the layout that needs least. {planner.memory_advice}")
    encoder_parameters, encoder_bytes = task.encoder_size(hardware.platform)
    encoder_bytes //= target.devices_per_host
    if encoder_bytes > hardware.bytes_per_device:
        notes.append("The text encoder does not fit on one host's devices. Choose a smaller model.encoder.")
        fits = False
    if task.micro_batches_matter and layout.num_micro_batches > 1:
        notes.append(f"Batch statistics would be taken over {layout.micro_batch_size:,} examples, not the whole batch.")
    if task.seq_len is None and method == _ESTIMATE:
        notes.append("This model's estimate is rough: it has not been checked against a TPU's or a GPU's compiler.")
    elif hardware.platform != "tpu" and method == _ESTIMATE:
        limit = "" if target.present else " The limit is JAX's default, 75% of a GPU."
        notes.append(f"The estimate is fitted to the TPU compiler.{limit}")
    if target.device.kind == ANY_GPU:
        notes.append("This GPU is taken to be an Ampere or a later one. Its speed is not known.")
    assert config.batch_size
    traffic = costs.traffic_bytes(task, layout, planner.dtype)
    seconds = _min_step_seconds(task, target, planner.dtype, parts["weights"] + parts["optimizer"])
    examples_per_second = config.batch_size / seconds if seconds else None
    link_speed = target.device.link_gb_per_s
    estimated = dict.fromkeys(("parts", "traffic_bytes", "traffic_seconds", "min_step_seconds"), _ESTIMATE)
    return RunPlan(
        target=target.name,
        model=task.title,
        parameters=task.num_parameters,
        batch_size=config.batch_size,
        seq_len=task.seq_len,
        image_size=task.image_size,
        fits=fits,
        method=method,
        bytes_per_device=max(total, encoder_bytes),
        limit_bytes=hardware.bytes_per_device,
        parts=parts,
        mesh=layout.mesh.sizes,
        micro_batch_size=layout.micro_batch_size,
        num_micro_batches=layout.num_micro_batches,
        remat=layout.remat,
        accumulator=layout.accumulator,
        dtype=planner.dtype,
        attention=planner.attention,
        traffic_bytes=traffic,
        traffic_seconds=sum(traffic.values()) / (link_speed * 1e9) if link_speed else None,
        min_step_seconds=seconds,
        max_tokens_per_second=examples_per_second * task.tokens_per_example
        if task.seq_len and examples_per_second
        else None,
        max_examples_per_second=examples_per_second,
        methods={"fits": method, "bytes_per_device": method, **estimated},
        settings=[
            f"mesh={layout.mesh}",
            f"compute.micro_batch_size={layout.micro_batch_size}",
            f"compute.remat={layout.remat}",
        ],
        notes=notes,
        recipe=config.recipe,
        encoder_parameters=encoder_parameters,
        encoder_bytes_per_device=encoder_bytes,
        active_parameters=task.num_active_parameters,
        trained_parameters=sum(spec.size for spec in task.trained.values()),
    )


def _min_step_seconds(task: Task, target: Target, dtype: str, state_bytes: int) -> float | None:
    """The arithmetic at the peak, or reading and writing the state once, whichever takes longer."""
    assert task.config.batch_size
    peak_flops = target.peak_flops(dtype)
    if not peak_flops:
        return None
    memory_speed = target.device.memory_gb_per_s
    moving = 2 * state_bytes / (memory_speed * 1e9) if memory_speed else 0.0
    return max(task.config.batch_size * task.flops_per_example / peak_flops, moving)
