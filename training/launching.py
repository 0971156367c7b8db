"""A run from end to end, for the command and the library alike: set it up on every rank, loop, and clean up."""

import gc
import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeAlias

from plait.configs.errors import UserError, install_advice
from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.data.splits import Question
from plait.training import resuming, starting
from plait.training.hardware.ranks import Ranks
from plait.training.pacing import Pacer
from plait.training.recording import summary
from plait.training.recording.recorder import Recorder
from plait.training.recording.saver import Saver
from plait.training.run import Run
from plait.training.scoring.validator import Validator
from plait.training.signals import StopRequest

# How launchers tell a process of the others: MPICH and Intel MPI, Open MPI, MVAPICH, Slurm's srun.
WORLD_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

Loop: TypeAlias = Callable[[Run, Validator, Saver, Pacer, Recorder, StopRequest], None]


class Ending(NamedTuple):
    folder: Path
    finished: bool = True
    closing: tuple[Config, list[Question], bool] | None = None  # on the leader; the last says if they were held out


def launch(loop: Loop, given: Values, resume: str | None, stop: StopRequest | None = None) -> Ending:
    """With `stop`, signals are heeded while it trains. Afterwards nothing is left of the run but its folder."""
    with joined() as ranks, ExitStack() as stack:
        if not resume and starting.only_sets_context(given):
            return Ending(Path(ranks.broadcast(str(starting.copy_with_context(given)) if ranks.leads else "")))
        try:
            return conduct(loop, given, resume, stop, ranks, stack)
        except (UserError, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)  # a notebook keeps the traceback, and would keep the model
            raise
        finally:
            gc.collect()  # the model's captured functions refer to their owners


def conduct(
    loop: Loop, given: Values, resume: str | None, stop: StopRequest | None, ranks: Ranks, stack: ExitStack
) -> Ending:
    run = resuming.resume(resume, given, ranks, stack) if resume else starting.start(given, ranks, stack)
    folder, validator = ranks.broadcast(run.folder.path if run.folder else Path()), Validator(run)
    saver = Saver(run, validator)
    try:
        with stop.listening() if stop else nullcontext(), run.clock, closing(Recorder(run)) as recorder:
            if run.folder:
                run.folder.write_files(run.corpus.files)
                summary.introduce(run, validator, folder)
            run.rehearse()
            loop(run, validator, saver, Pacer(run, validator.passed), recorder, stop or StopRequest())
    except KeyboardInterrupt:  # in a notebook. It comes at any moment, so the step under way may be taken again.
        if ranks.count == 1 and run.progress.step > saver.saved_step:
            saver.save()
            summary.say_stopped(run.progress.step, f"plait.train(resume={str(folder)!r})")
        raise
    finished = run.progress.step == run.steps
    if ranks.leads and finished:
        summary.say_finished(folder, run)
        return Ending(folder, closing=(run.config, run.corpus.questions(), run.corpus.held_out is not None))
    if ranks.leads:
        launcher = f"mpiexec -n {ranks.count} " * (ranks.count > 1)
        summary.say_stopped(run.progress.step, launcher + summary.command("train", "--resume", folder))
    return Ending(folder, finished)


def joined() -> AbstractContextManager[Ranks]:
    """The ranks that were launched with this one. An error inside the block ends them all."""
    sizes = [int(os.environ[name]) for name in WORLD_SIZES if name in os.environ]
    launched = max(sizes, default=1)
    if launched == 1 and (sizes or "PMIX_RANK" not in os.environ):  # PMIx alone does not say how many there are
        return nullcontext(Ranks())
    if not find_spec("mpi4py"):
        raise UserError(f"This was launched as one of several ranks, but mpi4py is missing. {install_advice('mpi')}")
    from plait.training.hardware.mpi import world

    return world(launched)
