"""Create the panels' presenters, and advance them on each timer tick."""

from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.presenters.review import ReviewPresenter
from DCCLNetSlicerLib.presenters.scores import ScoresPresenter
from DCCLNetSlicerLib.presenters.segment import SegmentPresenter
from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.presenters.train import TrainPresenter


class ModuleController:
    """Owns one presenter per panel. They all operate on one session, which stays open until `close`."""

    def __init__(self, session: ModuleSession) -> None:
        self.workspace = session.workspace
        self.setup_presenter = SetupPresenter(session, is_engine_busy=self._is_engine_busy)
        self.data_presenter = DataPresenter(session, self.setup_presenter)
        self.train_presenter = TrainPresenter(session, self.setup_presenter, self.data_presenter)
        self.segment_presenter = SegmentPresenter(session, self.setup_presenter, self.data_presenter)
        self.review_presenter = ReviewPresenter(
            session, self.setup_presenter, self.data_presenter, self.train_presenter
        )
        self.scores_presenter = ScoresPresenter(session, self.setup_presenter, self.train_presenter)
        session.add_reference()
        self._session = session
        self._is_closed = False
        self._presenters = (
            self.setup_presenter,
            self.data_presenter,
            self.train_presenter,
            self.segment_presenter,
            self.review_presenter,
            self.scores_presenter,
        )

    @property
    def is_busy(self) -> bool:
        """Whether any panel has work in progress, including a training run."""
        return any(presenter.is_busy for presenter in self._presenters)

    def process_tick(self, *, is_module_active: bool = True) -> None:
        """Advance every presenter. Unless `is_module_active`, they only continue tasks that were already started."""
        for presenter in self._presenters:
            presenter.process_tick(is_module_active=is_module_active)
        if self._session.environment.is_installing:
            # Windows cannot replace a library that a process has loaded.
            self._session.engine.release_workers()
        elif self.train_presenter.is_busy or self.scores_presenter.is_busy:
            # Training and cross-validation need the GPU memory that an idle worker holds.
            self._session.engine.release_workers(["segment"])

    def close(self) -> None:
        """Cancel the panels' tasks and release the session. A training run continues."""
        if self._is_closed:
            return
        self._is_closed = True
        for presenter in self._presenters:
            presenter.close()
        self._session.release()

    def _is_engine_busy(self) -> bool:
        if self._session.blocking_call_count or self.data_presenter.task_runner.is_busy:
            return True
        presenters = (self.train_presenter, self.segment_presenter, self.review_presenter, self.scores_presenter)
        return any(presenter.is_busy for presenter in presenters)
