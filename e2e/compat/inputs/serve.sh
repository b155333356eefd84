#!/bin/sh
# A server for `baton compare --command`. A stored run is named by the digest of the command's program,
# and this script has the same digest whichever build of Baton it starts.
exec "$SERVER" up --engine sim --sim-profile instant --http "127.0.0.1:$1" --grpc 127.0.0.1:0 --split "$2"
