"""The command's TLS flags."""

import argparse
import os
import ssl
from dataclasses import replace
from pathlib import Path

from seriatim.cluster.runtime.proxy.tls import VARIABLE, Tls
from seriatim.workers.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def path(text: str) -> str:
        return str(Path(text).expanduser().absolute())

    parser.add_argument(
        "--ssl-certfile", type=path, help="A PEM certificate. With it, the server speaks HTTPS."
    )
    parser.add_argument("--ssl-keyfile", type=path, help="Its private key, if that is in another file.")
    parser.add_argument("--ssl-ca-certs", type=path, help="The authorities that clients' certificates need.")
    parser.add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=range(3),
        default=0,
        help="A client's certificate is ignored (0, the default), checked if given (1) or required (2).",
    )
    parser.add_argument("--ssl-ciphers", help="An OpenSSL list of the ciphers for TLS 1.2.")
    parser.add_argument(
        "--enable-ssl-refresh",
        action=argparse.BooleanOptionalAction,
        help="Take up a new certificate and key when their files change.",
    )


def http_options(arguments: argparse.Namespace) -> dict[str, str]:
    """Serve's options for these flags, once the files are known to load. Call it before Ray starts."""
    tls = Tls(arguments.ssl_cert_reqs, arguments.ssl_ciphers, bool(arguments.enable_ssl_refresh))
    certificate = arguments.ssl_certfile
    if certificate is None:
        if arguments.ssl_keyfile or arguments.ssl_ca_certs or tls != Tls():
            raise StartupError("the TLS flags need --ssl-certfile")
        return {}
    if tls.cert_reqs and not arguments.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, against which to check a client")
    options = {"ssl_certfile": certificate, "ssl_keyfile": arguments.ssl_keyfile or certificate}
    options |= {"ssl_ca_certs": arguments.ssl_ca_certs} if arguments.ssl_ca_certs else {}
    if arguments.address:  # The files are on that cluster's nodes.
        if tls != Tls():
            raise StartupError(
                "--ssl-cert-reqs, --ssl-ciphers and --enable-ssl-refresh cannot reach a joined cluster.\n"
                "Leave them out, or end TLS in a proxy in front"
            )
        return options
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, options["ssl_keyfile"], password="")
        if arguments.ssl_ca_certs:
            context.load_verify_locations(arguments.ssl_ca_certs)
        replace(tls, refreshes=False).apply(context, certificate, options["ssl_keyfile"])
    except OSError as error:
        raise StartupError(
            f"cannot set up TLS from {', '.join(dict.fromkeys(options.values()))}: {error}.\n"
            "The files must be PEM, with a key that matches the certificate and has no password"
        ) from None
    os.environ[VARIABLE] = tls.to_json()
    return options
