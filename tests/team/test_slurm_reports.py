"""What Slurm's commands show of another user's job, and let one do to it."""


def test_another_user_sees_what_a_job_asks_for_but_nothing_private_and_cannot_change_it(team):
    team.start()
    alice, bob = team.user("alice"), team.user("bob")
    private = ("-o", "secret.out", "--comment", "secret", "--wrap", "srun -J secret true")
    job = alice.hirsel("slurm", "sbatch", "--parsable", "--wait", "-A", "lab", *private).stdout.strip()
    held = alice.hirsel("slurm", "sbatch", "--parsable", "--hold", *private).stdout.strip()

    for report in ("scontrol show job", "squeue -t all -o %all", "sacct -aP -o all"):
        own, others = (user.hirsel("slurm", *report.split()).stdout for user in (alice, bob))
        assert "secret" in own and str(alice.folder) in own
        assert "lab" in others and "secret" not in others and str(alice.folder) not in others
    for change in (
        f"scancel {held}",
        "scancel -u alice",
        f"scontrol release {held}",
        f"scontrol requeue {job}",
        f"scontrol update JobId={held} Dependency=",
    ):
        assert "alice" in bob.hirsel("slurm", *change.split(), status=1).stderr
    bob.hirsel("slurm", "scancel", "--state=PENDING")
    assert bob.hirsel("slurm", "squeue", "-ho", "%i %u %r").stdout == f"{held} alice JobHeldUser\n"
