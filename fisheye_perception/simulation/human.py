"""Skinned human meshes, from the anny body model. At rest they face -y, with z up."""

import os
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fisheye_perception.files import write_atomically
from fisheye_perception.geometry.pose import X_AXIS, Y_AXIS, Z_AXIS, make_rotation_matrix
from fisheye_perception.simulation.mesh import MaterialSampler, Mesh
from fisheye_perception.types import Array

SHAPE_COUNT = 40
PALE_SKIN_COLOR = np.array([0.62, 0.72, 0.9])
DARK_SKIN_COLOR = np.array([0.14, 0.2, 0.32])
HAIR_COLORS = np.array([[0.06, 0.06, 0.07], [0.1, 0.15, 0.23], [0.32, 0.5, 0.62], [0.55] * 3])

_rotate_x = partial(make_rotation_matrix, X_AXIS)
_rotate_y = partial(make_rotation_matrix, Y_AXIS)
_rotate_z = partial(make_rotation_matrix, Z_AXIS)


@dataclass(frozen=True)
class BodyModel:
    """Adult body shapes with one topology and one skeleton. The fields are the cache's keys."""

    vertices: Array  # (shapes, vertices, 3) meters
    joints: Array  # (shapes, bones, 3) meters
    faces: Array
    weights: Array  # (vertices, bones)
    parents: Array  # of the bones
    names: Array  # of the bones

    def select_vertices(self, *prefixes: str) -> Array:
        """Return a mask of the vertices that mostly follow the bones with these name prefixes."""
        bones = [index for index, name in enumerate(self.names) if name.startswith(prefixes)]
        return self.weights[:, bones].sum(1) > 0.5


def load_body_model() -> BodyModel:
    """Return the model from the user's cache. Filling the cache takes about a minute."""
    cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(cache_directory, "fisheye_perception", "bodies-1.npz")
    if not path.exists():
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **vars(_build_body_model()))
    with np.load(path) as arrays:
        return BodyModel(**arrays)


def _build_body_model() -> BodyModel:
    import anny
    import torch

    model = anny.Anny(rig="game_engine", skinning_method="lbs").to(dtype=torch.float32)
    rng = np.random.default_rng(0)
    phenotypes = {name: rng.uniform(0.2, 0.8, SHAPE_COUNT) for name in model.phenotype_labels} | {
        "gender": np.arange(SHAPE_COUNT) % 2,
        "age": rng.uniform(0.6, 0.95, SHAPE_COUNT),
        "weight": rng.uniform(0.4, 1, SHAPE_COUNT),
        "height": rng.uniform(0.25, 0.55, SHAPE_COUNT),
    }
    output = model(
        pose_parameters=torch.eye(4).repeat(SHAPE_COUNT, model.bone_count, 1, 1),
        phenotype_kwargs={name: torch.tensor(value).float() for name, value in phenotypes.items()},
    )
    vertices, joints = output["rest_vertices"].numpy(), output["rest_bone_heads"].numpy()
    weights = np.zeros((vertices.shape[1], model.bone_count), np.float32)
    indices = np.arange(len(weights))[:, None], model.vertex_bone_indices.numpy()
    np.add.at(weights, indices, model.vertex_bone_weights.numpy())
    parents, names = np.array(model.bone_parents), np.array(model.bone_labels)
    return BodyModel(vertices, joints, model.faces.numpy(), weights, parents, names)


@dataclass(frozen=True)
class Posture:
    """Joint angles in radians. Limbs have a left and a right angle, forward from hanging down."""

    torso: Array  # pitch, roll, yaw
    head: Array  # pitch, yaw
    thighs: Array
    calves: Array
    thigh_abduction: Array
    upper_arms: Array
    forearms: Array
    upper_arm_abduction: Array
    forearm_adduction: Array

    def interpolate(self, other: "Posture", weight: float) -> "Posture":
        """Return this posture at a `weight` of 0, and `other` at 1."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Posture(*(start + (end - start) * weight for start, end in pairs))


def sample_upright_posture(rng: np.random.Generator, stride: float = 0.0) -> Posture:
    """Return a standing or walking posture, with the left leg `stride` radians ahead."""
    swing = np.array([stride, -stride])
    is_carrying = rng.random(2) < 0.25
    arms = np.where(is_carrying, rng.uniform(0, 0.5, 2), rng.uniform(-0.1, 0.15, 2) - 0.7 * swing)
    return Posture(
        torso=rng.uniform([-0.03, -0.06, -0.15], [0.18, 0.06, 0.15]),
        head=rng.uniform([-0.1, -0.5], [0.5, 0.5]),
        thighs=swing,
        calves=swing - 0.06 - np.abs(swing) * np.where(swing < 0, 1.1, 0.4),
        thigh_abduction=rng.uniform(0, 0.08, 2),
        upper_arms=arms,
        forearms=arms + np.where(is_carrying, rng.uniform(1.1, 1.8, 2), rng.uniform(0.1, 0.5, 2)),
        upper_arm_abduction=rng.uniform(0.1, 0.25, 2),
        forearm_adduction=is_carrying * rng.uniform(0.1, 0.8, 2),
    )


def sample_seated_posture(rng: np.random.Generator) -> Posture:
    """Return a posture on a chair: working, leaning back, or with a raised hand."""
    is_raised = rng.random(2) < 0.05
    return Posture(
        torso=rng.uniform([-0.2, -0.12, -0.3], [0.55, 0.12, 0.3]),
        head=rng.uniform([-0.1, -0.7], [0.7, 0.7]),
        thighs=rng.uniform(1.35, 1.55, 2),
        calves=rng.uniform(-0.35, 0.35, 2),
        thigh_abduction=rng.uniform(0, 0.25, 2),
        upper_arms=np.where(is_raised, rng.uniform(1.2, 2.5, 2), rng.uniform(0.2, 0.95, 2)),
        forearms=np.where(is_raised, rng.uniform(2.4, 3.1, 2), rng.uniform(1.35, 2.1, 2)),
        upper_arm_abduction=rng.uniform(0.1, 0.5, 2),
        forearm_adduction=rng.uniform(0, 0.9, 2),
    )


def sample_reclined_posture(rng: np.random.Generator) -> Posture:
    """Return a posture far back in a chair, with the legs stretched out."""
    return replace(
        sample_seated_posture(rng),
        torso=rng.uniform([-0.8, -0.2, -0.3], [-0.15, 0.2, 0.3]),
        thighs=rng.uniform(1.15, 1.5, 2),
        calves=rng.uniform(0.3, 1.2) + rng.uniform(0, 0.25, 2),
        upper_arms=rng.uniform(-0.2, 0.5, 2),
    )


def sample_bent_posture(rng: np.random.Generator) -> Posture:
    """Return a posture that is bent over a table, or crouching."""
    crouch = float(rng.random() < 0.35)
    return replace(
        sample_upright_posture(rng),
        torso=rng.uniform([0.45, -0.1, -0.2], [1.2 - 0.4 * crouch, 0.1, 0.2]),
        thighs=rng.uniform(0, 0.3, 2) + 1.5 * crouch,
        calves=rng.uniform(-0.2, 0, 2) - 0.75 * crouch,
    )


@dataclass(frozen=True)
class Actor:
    """One posed person in the room's frame."""

    person_id: int
    position: Array  # (2,) meters
    mesh: Mesh


class Avatar:
    """A person with a random body shape, skin, hair and clothes."""

    def __init__(self, person_id: int, model: BodyModel, materials: MaterialSampler) -> None:
        shape_index = materials.rng.integers(len(model.vertices))
        self._person_id = person_id
        self._model = model
        self._joints = dict(zip(model.names.tolist(), model.joints[shape_index], strict=True))
        self._rest_mesh = self._make_clothed_mesh(model.vertices[shape_index], materials)

    def make_actor(self, posture: Posture, position: Array, heading: float) -> Actor:
        """Apply linear blend skinning, and put the hips over `position` with `heading` radians."""
        rotations = self._compute_bone_rotations(posture)
        transforms = np.zeros((len(self._joints), 3, 4), np.float32)
        transforms[0] = np.eye(3, 4)
        for bone, (name, joint) in list(enumerate(self._joints.items()))[1:]:
            parent = transforms[self._model.parents[bone]]
            rotation = rotations.get(name, parent[:, :3])
            transforms[bone] = np.c_[rotation, parent @ [*joint, 1] - rotation @ joint]
        blended = (self._model.weights @ transforms.reshape(-1, 12)).reshape(-1, 3, 4)
        vertices = np.einsum("vij,vj->vi", blended[..., :3], self._rest_mesh.vertices)
        vertices = vertices + blended[..., 3]
        origin = [*self._joints["pelvis"][:2], vertices[:, 2].min()]
        mesh = replace(self._rest_mesh, vertices=vertices - origin)
        return Actor(self._person_id, position, mesh.transform((*position, 0), heading))

    def _compute_bone_rotations(self, posture: Posture) -> dict[str, Array]:
        """Return absolute rotations. A bone that is not listed follows its parent."""
        pitch, roll, yaw = posture.torso
        head_pitch, head_yaw = posture.head
        chest = _rotate_z(yaw) @ _rotate_y(roll) @ _rotate_x(pitch)
        rotations = {
            "pelvis": _rotate_x(0.4 * pitch),
            "spine_01": _rotate_x(0.7 * pitch),
            "spine_02": chest,
            "neck_01": chest @ _rotate_x(head_pitch / 2),
            "head": chest @ _rotate_z(head_yaw) @ _rotate_x(head_pitch),
        }
        limbs = (
            ("thigh", "calf", posture.thighs, posture.thigh_abduction),
            ("calf", "foot", posture.calves, np.zeros(2)),
            ("upperarm", "lowerarm", posture.upper_arms, posture.upper_arm_abduction),
            ("lowerarm", "hand", posture.forearms, -posture.forearm_adduction),
        )
        for index, (side, sign) in enumerate((("l", 1), ("r", -1))):
            rotations[f"foot_{side}"] = np.eye(3)
            for bone, child, flexion, abduction in limbs:
                x, y, z = self._joints[f"{child}_{side}"] - self._joints[f"{bone}_{side}"]
                downward = _rotate_y(np.arctan2(x, np.hypot(y, z))) @ _rotate_x(np.arctan2(-y, -z))
                target = _rotate_x(-flexion[index]) @ _rotate_y(-sign * abduction[index])
                rotations[f"{bone}_{side}"] = target @ downward
        return rotations

    def _make_clothed_mesh(self, vertices: Array, materials: MaterialSampler) -> Mesh:
        rng = materials.rng
        select = self._model.select_vertices
        x, y, z = vertices.T
        head = select("head", "neck")
        below_crown = z.max() - z
        behind_head = y - self._joints["head"][1]
        is_nape = (behind_head > -0.03) & (below_crown < 0.18)
        hair = head & ((below_crown < rng.uniform(0.04, 0.08)) | is_nape)
        if rng.random() < 0.3:
            hair_length = rng.uniform(0.28, 0.48)
            hair |= (np.abs(x) < 0.1) & (behind_head > 0.01) & (below_crown < hair_length)
        hair &= rng.random() > 0.05
        skin = head | select("hand", "index", "middle", "ring", "pinky", "thumb")
        skin |= select("lowerarm") & (rng.random() < 0.4) | select("calf") & (rng.random() < 0.1)
        skin &= ~hair
        shirt = (z > self._joints["pelvis"][2] + rng.uniform(-0.15, 0.06)) | select("lowerarm")
        shirt &= ~skin & ~hair
        open_jacket = shirt & (np.abs(x) < 0.06) & (y < -0.03) & (rng.random() < 0.25)

        colors = np.tile(materials.sample_color() * rng.uniform(0.5, 1), (len(vertices), 1))
        for mask in (shirt, open_jacket, select("foot", "ball")):
            colors[mask] = materials.sample_color()
        colors[skin] = PALE_SKIN_COLOR + (DARK_SKIN_COLOR - PALE_SKIN_COLOR) * rng.random() ** 1.6
        colors[hair] = rng.choice(HAIR_COLORS, p=[0.5, 0.32, 0.11, 0.07]) * rng.uniform(0.7, 1.3)

        # The left half of the texture is the shirt's fabric, and the right half is nearly plain.
        fabric = materials.sample_fabric()
        texture = np.hstack([fabric, np.resize(materials.sample_noise(0.05), fabric.shape)])
        uv = np.c_[np.where(shirt, 0.25, 0.75) + (x + 0.6 * y) * 0.3, z * 1.2]
        mesh = Mesh(vertices, self._model.faces, colors, uv, texture)
        folds = np.sin(vertices @ rng.normal(0, 25, (3, 6)) + rng.uniform(0, 6, 6)).mean(1)
        thickness = rng.uniform(0.008, 0.02) + shirt * rng.uniform(0, 0.02) + 0.016 * folds
        clothed_vertices = vertices + mesh.normals * (thickness * ~skin)[:, None]
        return replace(mesh, vertices=clothed_vertices.astype(np.float32))
