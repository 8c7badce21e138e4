"""A real Mosquitto broker on loopback, and a plain subscriber."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import uuid

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client
from support.common import wait_until
from support.servers import find_free_port

MOSQUITTO_PATH = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
USERNAME = "counter"
PASSWORD = "p@ss:w/ö#rd %41"
LOGIN_SETTINGS = ["allow_anonymous false", "password_file logins"]
STATE_TOPIC = "fisheye/lab/state"
AVAILABILITY_TOPIC = "fisheye/lab/availability"


class MosquittoBroker:
    """`port` needs no login. Each of `listeners` holds the settings of one of `ports`."""

    def __init__(self, directory, **listeners):
        if not MOSQUITTO_PATH:
            pytest.skip("mosquitto is not installed; Debian and conda-forge have it")
        self._directory = directory
        self._subscribers = []
        self.port = find_free_port()
        self.ports = {name: find_free_port() for name in listeners}
        lines = [f"user {getpass.getuser()}", "per_listener_settings true", "persistence true"]
        lines += ["set_tcp_nodelay true", f"listener {self.port} 127.0.0.1", "allow_anonymous true"]
        for name, settings in listeners.items():
            lines += [f"listener {self.ports[name]} 127.0.0.1", *settings]
        (directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        command = ["mosquitto_passwd", "-c", "-b", "logins", USERNAME, PASSWORD]
        subprocess.run(command, cwd=directory, check=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        for subscriber in self._subscribers:
            subscriber.client.disconnect()
        self.kill()

    def start(self):
        def is_listening(port):
            assert self.process.poll() is None
            with socket.socket() as tcp_socket:
                return not tcp_socket.connect_ex(("127.0.0.1", port))

        command = [MOSQUITTO_PATH, "-c", "mosquitto.conf"]
        self.process = subprocess.Popen(command, cwd=self._directory)
        ports = [self.port, *self.ports.values()]
        wait_until(lambda: all(map(is_listening, ports)), description="the broker to listen")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def save_database(self):
        """Persist the retained messages, as the broker does every half hour."""
        path = self._directory / "mosquitto.db"
        path.unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        wait_until(path.exists, description="the broker's database")

    def create_subscriber(self):
        self._subscribers.append(MqttSubscriber(self.port))
        return self._subscribers[-1]

    def read_retained(self):
        messages = self.create_subscriber().messages
        return {message.topic: message.payload.decode() for message in messages if message.retain}


class MqttSubscriber:
    """Records the messages of all topics."""

    def __init__(self, port):
        self.messages = []
        self.latest = {}
        self.client = Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        self.client.on_message = self._on_message
        self.client.connect("127.0.0.1", port)
        self.client.subscribe("#")
        self.client.loop_start()
        self.synchronize()

    def synchronize(self):
        """Wait until everything that the broker has already received is here."""
        marker = f"marker/{uuid.uuid4()}"
        self.client.publish(marker)
        wait_until(lambda: marker in self.latest, description="the echo of a marker")

    def get_payloads(self, topic):
        return [message.payload.decode() for message in self.messages if message.topic == topic]

    def get_json(self, topic):
        return json.loads(self.latest.get(topic) or "{}")

    def _on_message(self, _client, _data, message):
        self.messages.append(message)
        self.latest[message.topic] = message.payload.decode()


def create_certificates(directory):
    """`ca` signs `broker`, for 127.0.0.1, and `client`. `other_ca` signs nothing."""
    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName="
    authority = "-addext keyUsage=keyCertSign"
    for name, options in [
        ("ca", authority),
        ("other_ca", authority),
        ("broker", f"{leaf}IP:127.0.0.1"),
        ("client", f"{leaf}DNS:client.example"),
    ]:
        new_key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        run_openssl(directory, f"req -x509 {new_key} -subj /CN={name} -out {name}.pem {options}")
    run_openssl(directory, "pkey -in client.key -aes128 -passout pass:phrase -out encrypted.key")


def create_recipe_certificates(directory):
    """Follow mosquitto-tls(7): the authority has no key usage, and the server only a name."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in [
        f"req -new -x509 -extensions v3_ca {new_key} -keyout ca.key -out ca.crt -subj /CN=ca",
        f"req -new {new_key} -keyout server.key -out server.csr -subj /CN=localhost",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt",
    ]:
        run_openssl(directory, arguments)


def run_openssl(directory, arguments):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)
