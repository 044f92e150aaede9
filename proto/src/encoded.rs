//! Messages that are encoded once and sent to many agents.

use std::marker::PhantomData;

use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType, skip_field};
use prost::{DecodeError, Message};
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use crate::agent::Update;

/// An [`Update`] in parts. Protobuf merges messages that follow one another, and so joins their
/// lists.
#[derive(Clone, Debug, Default)]
pub struct EncodedUpdate(pub Vec<Bytes>);

impl From<Update> for EncodedUpdate {
    fn from(update: Update) -> Self {
        Self(vec![update.encode_to_vec().into()])
    }
}

impl Message for EncodedUpdate {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.0.iter().for_each(|part| buffer.put_slice(part));
    }

    fn encoded_len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    /// Skips every field, as this type is only sent. Agents decode an [`Update`].
    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        skip_field(kind, tag, buffer, context)
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

/// The server's codec. Each stream keeps its buffers, so with a thousand agents they must be small.
#[derive(Default)]
pub struct SmallBufferCodec<T, U>(PhantomData<(T, U)>);

impl<T, U> SmallBufferCodec<T, U> {
    fn buffers() -> BufferSettings {
        let (first_size, send_from) = (1024, 1);
        BufferSettings::new(first_size, send_from)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for SmallBufferCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<T, U>::raw_encoder(Self::buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<T, U>::raw_decoder(Self::buffers())
    }
}
