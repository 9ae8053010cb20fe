"""A synchronous host that drives the core itself, with its own storage and model client."""

import time

from rho_fsm.core import Failure, effects, inputs
from rho_fsm.model import ProviderError
from rho_fsm.stepper import Open, Reply, Screen, Start, Tell, Write


def drive(agent, storage, model, command):
    """Carry out one command, as a new process would. Returns the events."""
    session, events = storage.session_id, []
    stepper = agent.open(session, storage.load())
    stepper.post(command)
    while (action := stepper.next()) is not None:
        match action:
            case Open():  # Take your lock here, if others may write to the session.
                stepper.opened(agent.load(session, storage.load()))
            case Screen():
                agent.screen(stepper, action)
            case Write(entries):
                try:
                    storage.append(entries)  # All of them or none, and durably.
                except OSError as error:
                    stepper.store_failed(error, str(error))
                else:
                    stepper.stored()
            case Tell(error=Exception() as error) | Reply(error=Exception() as error):
                raise error
            case Tell(step=step):
                events += step.events
            case Start(effect):
                stepper.post(carry_out(effect, agent, storage, model))
    return events


def carry_out(effect, agent, storage, model):
    match effect:
        case effects.CallModel() | effects.Summarize():
            try:
                return inputs.ModelReplied(effect.id, model(agent.request(effect, storage.load())))
            except ProviderError as error:
                return inputs.ModelFailed(effect.id, Failure(error.kind, str(error)))
        case effects.Wait() | effects.StopTools():
            time.sleep(effect.seconds)
            return inputs.TimerFired(effect.id)
        case _:
            return agent.answer_sync(effect, storage.session_id, storage.load())
