"""What can go wrong. Delays, reordering and repeats go on all the time, and are not listed."""


def _engine(world):
    """One that has work, if any has. `None` stands for a moment when there is no engine."""
    engines = [each for each in world.serve.listed() if not each.process.is_dead]
    return world.draw.choice([each for each in engines if each.scheduler.running] or engines or [None])


def _harm_workers(world, harm):
    if engine := _engine(world):
        world.num_harms += 1
        engine.workers.was_harmed = engine.workers.was_unlucky = True
        harm(engine.workers)


def kill_a_worker(world):
    _harm_workers(world, lambda workers: workers.kill())


def freeze_a_worker(world):
    _harm_workers(world, lambda workers: workers.process.freeze())


def hang_a_worker(world):
    """It is alive, and does no work."""
    _harm_workers(world, lambda workers: setattr(workers, "is_stuck", True))


def kill_an_engine(world):
    if engine := _engine(world):
        world.num_harms += 1
        engine.kill()
        world.serve.replace(engine, after_s=world.draw.random() / 2)


def cut_off_a_node(world):
    """Its engines fall silent together, and Serve is slow to notice."""
    for engine in world.serve.listed()[: world.draw.randint(1, 2)]:
        world.num_harms += 1
        engine.process.freeze(for_good=True)
        engine.workers.process.freeze()
        engine.workers.was_harmed = True
        world.serve.replace(engine, after_s=world.draw.choice([0.5, 2.5]))
        world.network.after(2, world.check_given_up, engine)


def pause_an_engine(world):
    """It wakes up, perhaps after it was given up, and goes on with its old attempts."""
    if (engine := _engine(world)) and not engine.process.is_stopped:
        world.num_harms += 1
        engine.process.freeze()
        world.network.after(world.draw.choice([0.3, 1.7]), engine.process.thaw)


def scale_down(world):
    if engine := _engine(world):
        world.num_harms += 1
        world.serve.replace(engine)


def kill_an_output_actor(world):
    world.num_harms += 1
    world.draw.choice(world.ingresses).outputs[-1].process.kill()


def freeze_an_output_actor(world):
    world.num_harms += 1
    world.draw.choice(world.ingresses).outputs[-1].process.freeze()


def kill_an_ingress(world):
    if len(world.ingresses) > 1:
        world.ingresses[1].die()
        for client in world.clients[1::2]:  # The first may be one that kills workers.
            if client.ingress is world.ingresses[1]:
                client.reconnect(world.ingresses[0])


def cut_a_connection(world):
    ingress = world.draw.choice([each for each in world.ingresses if not each.process.is_dead])
    world.draw.choice(world.clients[1:]).reconnect(ingress)


def pause_an_ingress(world):
    """No harm: it must not take its own pause for the silence of others."""
    process = world.draw.choice(world.ingresses).process
    process.freeze()
    world.network.after(1.7, process.thaw)


def drop_a_message(world):
    world.num_harms += 1
    world.drops.append(world.draw.random() < 0.3)


def cancel_a_request(world):
    world.draw.choice(world.clients).leave()


def preempt_a_sequence(world):
    if (engine := _engine(world)) and engine.scheduler.running and not engine.process.is_stopped:
        engine.scheduler.preempt(world.draw.choice(list(engine.scheduler.running.values())))
        engine.process.run(engine.core.launch)


def slow_a_step(world):
    world.slow_steps += 1


def update_the_weights(world):
    world.trainer.start(world.trainer.update)


def send_weights_that_do_not_fit(world):
    world.trainer.start(world.trainer.update, False)


def pause_for_a_trainer(world):
    mode = world.draw.choice(["keep", "keep", "wait", "abort"])
    world.trainer.start(world.trainer.halt, ("pause", mode, world.draw.random() < 0.5), ("resume",), mode)


def sleep_for_a_trainer(world):
    mode = world.draw.choice(["keep", "keep", "wait", "abort"])
    world.trainer.start(world.trainer.halt, ("sleep", world.draw.randrange(3), mode), ("wake_up", ()), mode)


def kill_the_coordinator(world):
    world.trainer.replace_coordinator()


TRAINER_FAULTS = [
    *[update_the_weights, pause_for_a_trainer] * 2,
    *[sleep_for_a_trainer, send_weights_that_do_not_fit, kill_the_coordinator],
]
FAULTS = [
    *[kill_a_worker, kill_an_engine, kill_an_output_actor, cancel_a_request, preempt_a_sequence] * 3,
    *[drop_a_message, scale_down, cut_a_connection] * 2,
    *[freeze_a_worker, hang_a_worker, cut_off_a_node, pause_an_engine, freeze_an_output_actor],
    *[kill_an_ingress, pause_an_ingress, slow_a_step],
]
